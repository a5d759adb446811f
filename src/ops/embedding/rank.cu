// The ranking on the GPU. A block takes a stretch, a tile at a time, and counts by ballots.
#include "core/cuda/reduce.h"
#include "ops/embedding/rank.h"

namespace fusegrad::embedding::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kItems = kRankTile / kThreads;
constexpr int kSharedBytes = kWarps * sizeof(Tally);

// A warp's adjacent part of a tile, in the order of its items and then its lanes.
struct Share {
  int64_t entries[kItems];
  // Bit i is lane i's: whether its term has a key, and whether it is the first with that key.
  uint32_t keyed[kItems];
  uint32_t firsts[kItems];
  Tally tally;

  FUSEGRAD_DEVICE Share(const Terms& sorted, int64_t end, int64_t tile) {
    const int lane = cuda::thread_x() % kWarpSize;
    const int64_t first = tile + (cuda::thread_x() - lane) * kItems + lane;
    int64_t before[kItems];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int64_t index = first + i * kWarpSize;
      entries[i] = index < end ? sorted.entries[index] : -1;
      before[i] = index < end && index > 0 ? sorted.entries[index - 1] : -1;
    }
    FUSEGRAD_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int64_t key = entries[i] >> sorted.key_shift;
      const bool has_key = key != kNoKey && key != sorted.skipped_key;
      keyed[i] = cuda::ballot(has_key);
      firsts[i] = cuda::ballot(has_key && key != before[i] >> sorted.key_shift);
      tally += {cuda::count_bits(keyed[i]), cuda::count_bits(firsts[i])};
    }
  }
};

template <class Visit>
FUSEGRAD_DEVICE void for_each_share(const Rank& pass, Visit visit) {
  const int64_t begin = cuda::block_index() * pass.stretch;
  const int64_t end = lesser(begin + pass.stretch, pass.sorted.present());
  for (int64_t tile = begin; tile < end; tile += kRankTile) visit(Share(pass.sorted, end, tile));
}

struct Sums {
  Tally earlier_warps;
  Tally all_warps;
};

FUSEGRAD_DEVICE Sums sum_over_warps(const Tally& of_warp) {
  auto* tallies = reinterpret_cast<Tally*>(cuda::shared_memory());
  const int warp = cuda::thread_x() / kWarpSize;
  if (cuda::thread_x() % kWarpSize == 0) tallies[warp] = of_warp;
  cuda::sync_block();
  Sums sums;
  for (int i = 0; i < kWarps; ++i) {
    if (i == warp) sums.earlier_warps = sums.all_warps;
    sums.all_warps += tallies[i];
  }
  cuda::sync_block();
  return sums;
}

FUSEGRAD_KERNEL(kThreads)
tally_kernel(FUSEGRAD_CONSTANT Rank pass) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  Tally of_warp;
  for_each_share(pass, [&](const Share& share) { of_warp += share.tally; });
  const Tally all = sum_over_warps(of_warp).all_warps;
  if (cuda::thread_x() == 0) pass.tallies[cuda::block_index()] = all;
}

FUSEGRAD_KERNEL(kThreads)
list_kernel(FUSEGRAD_CONSTANT Rank pass) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  Tally before;
  for (uint32_t i = cuda::thread_x(); i < cuda::block_index(); i += kThreads) {
    before += pass.tallies[i];
  }
  before = {cuda::sum_across(before.entries), cuda::sum_across(before.distinct)};
  const int lane = cuda::thread_x() % kWarpSize;
  const uint32_t up_to_lane = ~0U >> (kWarpSize - 1 - lane);
  for_each_share(pass, [&](const Share& share) {
    const Sums sums = sum_over_warps(share.tally);
    Tally start = before;
    start += sums.earlier_warps;
    before += sums.all_warps;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kItems; ++i) {
      Tally through = start;
      through += {cuda::count_bits(share.keyed[i] & up_to_lane),
                  cuda::count_bits(share.firsts[i] & up_to_lane)};
      if ((share.keyed[i] >> lane & 1) != 0) {
        pass.list(share.entries[i], (share.firsts[i] >> lane & 1) != 0, through);
      }
      start += {cuda::count_bits(share.keyed[i]), cuda::count_bits(share.firsts[i])};
    }
  });
  const int64_t stretches = pass.stretches();
  if (cuda::thread_x() == 0 && cuda::block_index() + 1 == stretches) {
    pass.tallies[stretches] = before;
  }
}

}  // namespace

void tally(const Context& context, const Rank& pass) {
  cuda::launch(context, cuda::handle_of<&tally_kernel>(),
               {pass.stretches(), kThreads, 1, kSharedBytes}, pass);
}

void list_ranks(const Context& context, const Rank& pass) {
  cuda::launch(context, cuda::handle_of<&list_kernel>(),
               {pass.stretches(), kThreads, 1, kSharedBytes}, pass);
}

}  // namespace fusegrad::embedding::gpu
