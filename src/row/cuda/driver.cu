// Launches a GPU plan, and holds the small kernels that serve every program.
#include <algorithm>
#include <bit>

#include "core/cuda/simt.h"
#include "row/cuda/cursor.h"
#include "row/engine.h"

namespace fusegrad::row::gpu {
namespace {

constexpr int kMaskThreads = 256;
constexpr int kRotateThreads = 256;
constexpr int kSumThreads = 512;

FUSEGRAD_KERNEL(kMaskThreads)
mask_kernel(FUSEGRAD_CONSTANT Dropout dropout, int64_t rows) {
  cuda::await_earlier_kernels();
  const int64_t index = int64_t{cuda::block_index()} * kMaskThreads + cuda::thread_x();
  if (index >= rows * dropout.row_bytes) return;
  dropout.mask[index] = draw_live_byte(dropout, dropout.read_seed(), index / dropout.row_bytes,
                                       index % dropout.row_bytes);
}

template <class Bits>
FUSEGRAD_DEVICE void copy_rotated(const void* from, void* to, int64_t width, int64_t column) {
  FUSEGRAD_UNROLL
  for (int head = 0; head < kPackSize; ++head) {
    const int64_t source = column + head - (column + head < width ? 0 : width);
    static_cast<Bits*>(to)[head * rotated_length(width) + column] =
        column < width ? static_cast<const Bits*>(from)[source] : 0;
  }
}

FUSEGRAD_KERNEL(kRotateThreads)
rotate_kernel(FUSEGRAD_CONSTANT Norm norm, void* weights, void* biases) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const bool is_bias = cuda::thread_y() == 1;
  const Parameter& from = is_bias ? norm.bias : norm.weight;
  void* to = is_bias ? biases : weights;
  const int64_t column = int64_t{cuda::block_index()} * cuda::threads_x() + cuda::thread_x();
  if (column >= rotated_length(norm.width)) return;
  if (from.element_bytes == 2) copy_rotated<uint16_t>(from.data, to, norm.width, column);
  if (from.element_bytes == 4) copy_rotated<uint32_t>(from.data, to, norm.width, column);
}

struct SumPair {
  StridedSum sums[2];
  uint32_t blocks_each;
};

// Along x a block takes adjacent outputs; along y it shares their terms.
template <class Real>
FUSEGRAD_KERNEL(kSumThreads)
sum_kernel(FUSEGRAD_CONSTANT SumPair pair) {
  cuda::await_earlier_kernels();
  const StridedSum& sum = pair.sums[cuda::block_index() / pair.blocks_each];
  const int64_t output =
      int64_t{cuda::block_index() % pair.blocks_each} * cuda::threads_x() + cuda::thread_x();
  double total = 0;
  if (output < sum.outputs) {
    constexpr int kInFlight = 8;
    const int step = cuda::threads_y();
    for (int64_t first = cuda::thread_y(); first < sum.terms; first += int64_t{kInFlight} * step) {
      Real terms[kInFlight];
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t term = first + int64_t{i} * step;
        const int64_t index = output * sum.output_stride + term * sum.term_stride;
        terms[i] = term < sum.terms ? static_cast<const Real*>(sum.in)[index] : 0;
      }
      for (const Real term : terms) total += term;
    }
  }

  double* mine = reinterpret_cast<double*>(cuda::shared_memory()) +
                 (cuda::thread_y() * cuda::threads_x() + cuda::thread_x());
  for (int half = cuda::threads_y() / 2; half > 0; half /= 2) {
    if (cuda::thread_y() >= half && cuda::thread_y() < 2 * half) *mine = total;
    cuda::sync_block();
    if (cuda::thread_y() < half) total += mine[int64_t{half} * cuda::threads_x()];
  }
  if (cuda::thread_y() == 0 && output < sum.outputs) store_as(sum.dtype, sum.out, output, total);
}

}  // namespace

void run(const Context& context, const void* program, const Norm& norm, const GpuPlan& plan) {
  GpuGrid grid = plan.grid;
  void* arguments[] = {const_cast<void*>(program), const_cast<Norm*>(&norm), &grid};
  if (plan.storage == Storage::kSplit) {
    grid.phase = Phase::kTileSums;
    cuda::launch_with(context, plan.kernel.handle, plan.launch, arguments);
    grid.phase = Phase::kFinish;
  }
  cuda::launch_with(context, plan.kernel.handle, plan.launch, arguments);
}

void draw_mask(const Context& context, const Dropout& dropout, int64_t rows) {
  cuda::launch(context, cuda::handle_of<&mask_kernel>(),
               {ceil_div<int64_t>(rows * dropout.row_bytes, kMaskThreads), kMaskThreads}, dropout,
               rows);
}

void rotate_parameters(const Context& context, const Norm& norm, void* weights, void* biases) {
  constexpr int kColumns = kRotateThreads / 2;
  cuda::launch(context, cuda::handle_of<&rotate_kernel>(),
               {ceil_div<int64_t>(norm.width, kColumns), kColumns, 2}, norm, weights, biases);
}

void sum(const Context& context, std::span<const StridedSum> sums) {
  const StridedSum& first = sums.front();
  // Eight floats are one sector of memory, so a narrower block would waste part of each read.
  const int64_t most = kSumThreads / std::bit_ceil<uint64_t>(std::min<int64_t>(first.outputs, 8));
  const auto sharers = static_cast<int>(std::bit_ceil<uint64_t>(std::min(first.terms / 4, most)));
  const int outputs = kSumThreads / sharers;
  const auto blocks = ceil_div<int64_t>(first.outputs, outputs);
  const cuda::Kernel kernel = first.dtype == DType::kFloat64
                                  ? cuda::handle_of<&sum_kernel<double>>()
                                  : cuda::handle_of<&sum_kernel<float>>();
  cuda::launch(context, kernel,
               {blocks * std::ssize(sums), outputs, sharers, kSumThreads * sizeof(double)},
               SumPair{{first, sums.back()}, static_cast<uint32_t>(blocks)});
}

}  // namespace fusegrad::row::gpu
