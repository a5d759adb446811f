// The mask, the buckets and the planner, which need no kernel.
#include <random>

#include "ops/attention/plan.h"
#include "reference_attention.h"

namespace fusegrad::testing {
namespace {

using namespace attention;

TEST(AttentionMask, IsTheFormulaForAnyRunOfItems) {
  std::mt19937 draw(3);
  for (int round = 0; round < 3000; ++round) {
    const auto below = [&](int end) { return static_cast<int>(draw() % end); };
    const int length = 1 + below(14);
    const int targets = below(2) * below(length + 1);
    const int window = below(2) * below(length + 1);
    const MaskRule rule{below(2) == 0, window > 0 ? window : length, below(2) * below(length + 2)};
    const Mask mask(rule, length, targets);
    const bool are_keys = below(2) == 0;
    const int first = below(length);
    const int count = 1 + below(4);
    uint64_t any = 0;
    uint64_t all = ~uint64_t{0};
    for (int own = first; own < std::min(first + count, length); ++own) {
      uint64_t bits = 0;
      for (int other = 0; other < length; ++other) {
        const bool is_seen = sees(are_keys ? other : own, are_keys ? own : other, length, targets,
                                  rule.causal, window, rule.context);
        bits |= uint64_t{is_seen} << other;
      }
      ASSERT_EQ(mask.of_any(are_keys, own, 1).bits_from(0), bits) << round;
      for (int other = 0; other < length && mask.are_ordinary(own, 1); ++other) {
        if (!mask.are_ordinary(other, 1)) continue;
        ASSERT_EQ(mask.band_of(are_keys, own).bits_from(other) & 1, bits >> other & 1) << round;
      }
      any |= bits;
      all &= bits;
    }
    ASSERT_EQ(any & ~mask.of_any(are_keys, first, count).bits_from(0), 0) << round;
    ASSERT_EQ(mask.of_all(are_keys, first, count).bits_from(0) & ~all, 0) << round;
  }
}

TEST(AttentionMask, SkipsWhatAWindowAndTheTargetsLeaveEmpty) {
  const Reach of_targets = Mask({true, 100, 10}, 1000, 300).of_any(false, 896, 64);
  std::vector<int> tiles;
  for (int tile = of_targets.next_tile(0, 64); tile != Reach::kNoTile;
       tile = of_targets.next_tile(tile + 64, 64)) {
    tiles.push_back(tile);
  }
  EXPECT_EQ(tiles, (std::vector{576, 640, 896}));
}

TEST(AttentionBuckets, CountTheEdgesAroundEachOne) {
  std::mt19937_64 draw(4);
  std::vector<int64_t> edges{-5, 0, 1, 1, 2, 100, 101, 102, 103, 103, INT64_MAX};
  for (int bits = 1; bits < 64; ++bits) edges.push_back(static_cast<int64_t>(draw() >> bits));
  std::ranges::sort(edges);
  std::vector<Cell> cells(Buckets::kCells);
  const Buckets buckets{edges.data(), cells.data(), static_cast<int>(edges.size())};
  for (int i = 0; i < Buckets::kCells; ++i) cells[i] = buckets.make_cell(i);
  for (const int64_t edge : edges) {
    for (const int64_t gap : {edge - 1, edge, edge / 2, edge - edge / 9}) {
      if (gap < 0) continue;
      const auto expected = std::ranges::upper_bound(edges, gap) - edges.begin();
      EXPECT_EQ(buckets.between(-7, gap - 7), expected) << gap;
      EXPECT_EQ(buckets.between(gap, 0), expected) << gap;
    }
  }
  EXPECT_EQ(buckets.between(INT64_MIN, INT64_MAX), std::ssize(edges));
}

TEST(AttentionPlan, FitsTheWidestHeadsOnEveryGpu) {
  float anything = 0;
  const Rows rows{&anything, 0, 256, 256, 256, 256, 16};
  const Sweep sweep{true, {rows, rows}, {rows, rows}, {rows}};
  for (const int kilobytes : {99, 163, 227}) {
    const GpuProfile gpu{.shared_bytes_per_block = kilobytes * 1024, .has_tiles = kilobytes == 227};
    for (const DType dtype : kFloats) {
      const Problem problem{.dtype = dtype,
                            .allows_tf32 = true,
                            .sequences = {{&anything}, 1, 4096, 4096},
                            .heads = 1,
                            .bias = {&anything}};
      const gpu::Plan plan = gpu::plan_sweep(problem, sweep, gpu, {});
      EXPECT_LE(plan.shared_bytes, gpu.shared_bytes_per_block);
      EXPECT_LE(gpu::plan_bias_pass(problem, sweep, gpu).shared_bytes, gpu.shared_bytes_per_block);
    }
  }
}

}  // namespace
}  // namespace fusegrad::testing
