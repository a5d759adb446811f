// The segmented sum's last level on the GPU, which adds up all of each run's slots in one launch.
//
// Such a run starts in a chunk's second slot, and goes on in the first slots of the next chunks.
// Along x a block takes columns, and along y adjacent chunks. A run that spans fewer chunks than
// the block is summed where it starts. At most one is longer, and takes the whole block.
#include <algorithm>
#include <bit>

#include "core/cuda/reduce.h"
#include "ops/embedding/passes.h"
#include "ops/embedding/store_sums.h"

namespace fusegrad::embedding::gpu {
namespace {

// Narrow blocks share a long run among many threads.
constexpr int kMostLanes = 4;
constexpr int kHeight = 64;
constexpr int kMostThreads = kMostLanes * kHeight;
// Slots that a thread has in flight.
constexpr int kBatch = 8;

template <class Real, int kAccess>
struct Sums {
  Real values[kAccess]{};
};

// The key of the run that reaches a chunk from the one before.
FUSEGRAD_DEVICE int64_t key_into(const Terms& slots, int64_t chunk) {
  return (2 * chunk < slots.count ? slots.entries[2 * chunk] : kNoKey) >> 1;
}

// Over every `step`th chunk from `first` on, as far as the run of `key` reaches.
template <class Real, int kAccess>
FUSEGRAD_DEVICE Sums<Real, kAccess> sum_along(const Terms& slots, int64_t key, int64_t first,
                                              int step, int64_t column) {
  using Run = cuda::Run<Real, kAccess>;
  Sums<Real, kAccess> sums;
  const auto reached_from = [&](int64_t chunk) {
    int reached = 0;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kBatch; ++i) reached += key_into(slots, chunk + i * step) == key ? 1 : 0;
    return reached;
  };
  FUSEGRAD_NO_UNROLL
  for (int reached = reached_from(first); reached > 0; first += kBatch * step) {
    Run runs[kBatch]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (i < reached) runs[i] = Run::load(slots.rows.at<Real>(2 * (first + i * step)) + column);
    }
    // The next keys arrive with these rows.
    reached = reached == kBatch ? reached_from(first + kBatch * step) : 0;
    FUSEGRAD_UNROLL
    for (int j = 0; j < kAccess; ++j) {
      Real sum = 0;
      FUSEGRAD_UNROLL
      for (const Run& run : runs) sum += run[j];
      sums.values[j] += sum;
    }
  }
  return sums;
}

template <class Real, int kAccess>
FUSEGRAD_KERNEL_FOR(kMostThreads, 3)
merge_kernel(FUSEGRAD_CONSTANT MergeSlots pass, uint32_t strips) {
  using Part = Sums<Real, kAccess>;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const Terms& slots = pass.slots;
  const int64_t chunk = int64_t{cuda::block_index() / strips} * kHeight + cuda::thread_y();
  const int64_t column =
      (int64_t{cuda::block_index() % strips} * cuda::threads_x() + cuda::thread_x()) * kAccess;
  const bool has_columns = column < pass.width;
  const int64_t entry = 2 * chunk < slots.count ? slots.entries[2 * chunk + 1] : kNoKey;
  const int64_t far_key = key_into(slots, chunk + kHeight);
  const int64_t key = entry >> 1;
  const bool starts = key != kNoKey && (entry & 1) != 0;
  const bool starts_long = starts && key == far_key;

  const bool finishes = starts && has_columns;
  cuda::Run<Real, kAccess> first{};
  if (finishes) first = first.load(slots.rows.at<Real>(2 * chunk + 1) + column);
  Part part;
  if (finishes && !starts_long) part = sum_along<Real, kAccess>(slots, key, chunk + 1, 1, column);

  // After the reduction's memory: the long run's start, its key and its total.
  auto* shared = reinterpret_cast<int64_t*>(cuda::shared_memory() + kMostThreads * sizeof(Part));
  if (starts_long && cuda::thread_x() == 0) {
    shared[0] = chunk;
    shared[1] = key;
  }
  if (cuda::any_in_block(starts_long)) {
    Part share;
    if (has_columns) {
      share = sum_along<Real, kAccess>(slots, shared[1], shared[0] + 1 + cuda::thread_y(), kHeight,
                                       column);
    }
    cuda::reduce_down(share, [](Part& mine, const Part& other) {
      for (int j = 0; j < kAccess; ++j) mine.values[j] += other.values[j];
    });
    auto* totals = reinterpret_cast<Part*>(shared + 2);
    if (cuda::thread_y() == 0) totals[cuda::thread_x()] = share;
    cuda::sync_block();
    if (starts_long) part = totals[cuda::thread_x()];
  }
  if (!finishes) return;
  for (int j = 0; j < kAccess; ++j) part.values[j] += first[j];
  end_run<Real>(pass.results, pass.results.claim(key), column, part.values,
                [&] { return pass.sorted.inverse_count(key, 0, pass.sorted.present()); });
}

}  // namespace

void run(const Context& context, DType dtype, const MergeSlots& pass) {
  const int64_t accesses = pass.width / pass.access;
  const auto lanes =
      static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(accesses), kMostLanes));
  const auto strips = static_cast<uint32_t>(ceil_div<int64_t>(accesses, lanes));
  cuda::with_run_type(dtype, pass.access, [&](auto zero, auto access) {
    using Real = Wide<decltype(zero)>;
    constexpr int kAccess = std::min<int>(decltype(access)::value, 16 / sizeof(Real));
    constexpr int kSharedBytes = kMostLanes * (kHeight + 1) * sizeof(Sums<Real, kAccess>) + 16;
    cuda::launch(
        context, cuda::handle_of<&merge_kernel<Real, kAccess>>(),
        {ceil_div<int64_t>(pass.slots.count / 2, kHeight) * strips, lanes, kHeight, kSharedBytes},
        pass, strips);
  });
}

}  // namespace fusegrad::embedding::gpu
