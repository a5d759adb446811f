// var_mean's column passes on the GPU.
#include <algorithm>
#include <bit>

#include "core/alignment.h"
#include "core/cuda/reduce.h"
#include "ops/var_mean/columns.h"

namespace fusegrad::var_mean::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWidestAccess = 4;
// Rows that a thread has in flight.
constexpr int kChunkRows = 8;

template <class T, int kAccess>
struct alignas(kAccess * sizeof(T) < 16 ? kAccess * sizeof(T) : 16) Run {
  T values[kAccess];
};

// The pivot follows the mean, or a mean near 0 would keep the rounding of its first few values'.
template <class Real>
FUSEGRAD_DEVICE void merge_into(Moments<Real>& mine, const Moments<Real>& other) {
  mine.merge(other);
  mine = mine.template as<Real>();
}

// Leaves the threads with y = 0 holding the merge over y.
template <class Real>
FUSEGRAD_DEVICE void merge_down_block(Moments<Real>& moments) {
  cuda::reduce_down(moments, [](auto& mine, const auto& other) { merge_into(mine, other); });
  cuda::sync_block();
}

// Along x a block takes adjacent columns; along y it shares a slice's rows.
template <class T, int kAccess>
FUSEGRAD_KERNEL(kThreads)
columns_kernel(FUSEGRAD_CONSTANT DownColumns pass, uint32_t bands) {
  using Real = Wide<T>;
  cuda::await_earlier_kernels();
  const int64_t columns = pass.shape.columns();
  const int64_t slice = cuda::block_index() / bands;
  const int64_t column =
      (int64_t{cuda::block_index() % bands} * cuda::threads_x() + cuda::thread_x()) * kAccess;
  const int64_t begin = slice % pass.slices * pass.slice_rows;
  const int64_t end = column < columns ? lesser(begin + pass.slice_rows, pass.shape.strided) : 0;
  const int64_t origin = slice / pass.slices * pass.shape.strided * columns + column;
  const int64_t step = cuda::threads_y();

  Moments<Real> moments[kAccess];
  for (int64_t row = begin + cuda::thread_y(); row < end; row += kChunkRows * step) {
    Run<T, kAccess> runs[kChunkRows]{};
    int count = 0;
    const T* first = static_cast<const T*>(pass.input) + (origin + row * columns);
    for (int i = 0; i < kChunkRows; ++i) {
      if (row + i * step >= end) continue;
      runs[i] = *reinterpret_cast<const Run<T, kAccess>*>(first + i * step * columns);
      ++count;
    }
    const Real inverse_count = cuda::reciprocal(static_cast<Real>(count));
    FUSEGRAD_UNROLL
    for (int j = 0; j < kAccess; ++j) {
      Real pivot = 0;
      for (const auto& run : runs) pivot += widen(run.values[j]);
      pivot *= inverse_count;
      const auto sums_in = [&](row::Frame<Real> frame, row::Frame<Real> /*step*/) {
        row::Sums<Real> sums;
        for (int i = 0; i < kChunkRows; ++i) {
          const Real distance = i < count ? frame.distance(widen(runs[i].values[j])) : 0;
          sums.distances += distance;
          sums.squares = std::fma(distance, distance, sums.squares);
        }
        return sums;
      };
      merge_into(moments[j], Moments<Real>::around(pivot, count, inverse_count, true, sums_in));
    }
  }
  FUSEGRAD_UNROLL
  for (int j = 0; j < kAccess; ++j) {
    merge_down_block(moments[j]);
    if (cuda::thread_y() == 0 && column < columns) {
      pass.sink.record<T>(slice * columns + column + j, moments[j]);
    }
  }
}

template <class T>
FUSEGRAD_KERNEL(kThreads)
merge_kernel(FUSEGRAD_CONSTANT Merge pass) {
  cuda::await_earlier_kernels();
  const int64_t result = int64_t{cuda::block_index()} * cuda::threads_x() + cuda::thread_x();
  const bool live = result < pass.shape.results();
  Moments<double> moments;
  if (live) moments = pass.of<Wide<T>, double>(result, cuda::thread_y(), cuda::threads_y());
  merge_down_block(moments);
  if (live && cuda::thread_y() == 0) pass.sink.record<T>(result, moments);
}

// A thread's runs are a block apart, and it takes several so as to have several loads in flight.
constexpr int kGradientRuns = 4;

template <class T, int kAccess, class Index>
FUSEGRAD_KERNEL(kThreads)
gradient_kernel(FUSEGRAD_CONSTANT Gradient pass) {
  cuda::await_earlier_kernels();
  const Shape& shape = pass.shape;
  const auto start = [](int run) {
    return ((int64_t{cuda::block_index()} * kGradientRuns + run) * kThreads + cuda::thread_x()) *
           kAccess;
  };
  Run<T, kAccess> runs[kGradientRuns];
  for (int run = 0; run < kGradientRuns; ++run) {
    if (start(run) >= shape.numel()) continue;
    runs[run] = static_cast<const Run<T, kAccess>*>(pass.input)[start(run) / kAccess];
  }
  FUSEGRAD_UNROLL
  for (int run = 0; run < kGradientRuns; ++run) {
    if (start(run) >= shape.numel()) continue;
    const Index cell = static_cast<Index>(start(run)) / static_cast<Index>(shape.inner);
    const auto kept = static_cast<Index>(shape.kept);
    const int64_t result = cell / static_cast<Index>(shape.strided * kept) * kept + cell % kept;
    for (int i = 0; i < kAccess; ++i) {
      runs[run].values[i] = pass.of(runs[run].values[i], shape.inner == 1 ? result + i : result);
    }
    static_cast<Run<T, kAccess>*>(pass.d_input)[start(run) / kAccess] = runs[run];
  }
}

bool allows_widest_access(const void* data, int64_t run) {
  return is_aligned(data) && run % kWidestAccess == 0;
}

// A block as wide as there are columns, up to `most`, whose other threads share the rows.
cuda::Launch block_for(int64_t columns, int64_t rows, int most) {
  const auto across = std::bit_ceil<uint64_t>(std::min<int64_t>(columns, most));
  const auto down = std::min(kThreads / across, std::bit_ceil<uint64_t>(rows));
  return {.threads_x = static_cast<int>(kThreads / down),
          .threads_y = static_cast<int>(down),
          .shared_bytes = kThreads * sizeof(Moments<double>)};
}

}  // namespace

int64_t slice_rows(const Shape& shape, const GpuProfile& gpu) {
  // Eight blocks for each multiprocessor fill the chip twice over. A thread merges a bounded
  // number of chunks, which bounds the error.
  const int64_t threads = int64_t{8} * kThreads * gpu.multiprocessors;
  const auto across = ceil_div<int64_t>(shape.columns(), kWidestAccess);
  const int64_t down = block_for(across, shape.strided, kWarpSize).threads_y;
  const int64_t chunks = ceil_div(shape.outer * across * shape.strided, threads * kChunkRows);
  return std::clamp<int64_t>(chunks, 4, 256) * kChunkRows * down;
}

void run(const Context& context, DType dtype, const DownColumns& pass) {
  const bool widest = allows_widest_access(pass.input, pass.shape.columns());
  const int64_t across = pass.shape.columns() / (widest ? kWidestAccess : 1);
  cuda::Launch shape =
      block_for(across, ceil_div<int64_t>(pass.shape.strided, kChunkRows), kWarpSize);
  const auto bands = static_cast<uint32_t>(ceil_div<int64_t>(across, shape.threads_x));
  shape.blocks = pass.shape.outer * pass.slices * bands;
  const cuda::Kernel kernel = with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    return widest ? cuda::handle_of<&columns_kernel<T, kWidestAccess>>()
                  : cuda::handle_of<&columns_kernel<T, 1>>();
  });
  cuda::launch(context, kernel, shape, pass, bands);
}

void run(const Context& context, DType dtype, const Merge& pass) {
  cuda::Launch shape = block_for(pass.shape.results(), pass.shape.strided, 4);
  shape.blocks = ceil_div<int64_t>(pass.shape.results(), shape.threads_x);
  const cuda::Kernel kernel = with_float_type(
      dtype, [](auto zero) { return cuda::handle_of<&merge_kernel<decltype(zero)>>(); });
  cuda::launch(context, kernel, shape, pass);
}

void run(const Context& context, DType dtype, const Gradient& pass) {
  const Shape& shape = pass.shape;
  const int64_t run = shape.inner > 1 ? shape.inner : shape.kept;
  // 64-bit division is slow, so only a tensor that needs it takes it.
  const bool small = shape.numel() <= int64_t{UINT32_MAX};
  const bool widest =
      small && allows_widest_access(pass.input, run) && allows_widest_access(pass.d_input, run);
  const cuda::Kernel kernel = with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    return widest  ? cuda::handle_of<&gradient_kernel<T, kWidestAccess, uint32_t>>()
           : small ? cuda::handle_of<&gradient_kernel<T, 1, uint32_t>>()
                   : cuda::handle_of<&gradient_kernel<T, 1, int64_t>>();
  });
  const int64_t block_elements = int64_t{kThreads} * kGradientRuns * (widest ? kWidestAccess : 1);
  cuda::launch(context, kernel, {ceil_div(shape.numel(), block_elements), kThreads}, pass);
}

}  // namespace fusegrad::var_mean::gpu
