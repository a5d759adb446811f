#include <gtest/gtest.h>

#include "core/check.h"
#include "core/chips.h"
#include "ops/layer_norm/program.h"
#include "ops/norm_multiply_dropout/program.h"
#include "row/engine.h"
#include "row/plan.h"

namespace fusegrad::row {
namespace {

constexpr GpuProfile kAmpere{108, 164 * 1024, 163 * 1024, int64_t{40} << 20};
constexpr GpuProfile kHopper{132,
                             228 * 1024,
                             227 * 1024,
                             int64_t{50} << 20,
                             {0, 0, 66, 39, 32, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7}};

Problem problem(int64_t rows, int64_t width, bool backward = false, bool dropout = false) {
  const int access = width % 8 == 0 ? 8 : width % 2 == 0 ? 2 : 1;
  return {DType::kBFloat16, rows, 1, width, access, backward, dropout};
}

GpuPlan plan(const Problem& problem, const GpuProfile& gpu = kHopper,
             const char* preferences = "") {
  return plan_for_gpu(problem,
                      problem.backward ? gpu::kernels<gate::Backward<false>>(problem.dtype)
                                       : gpu::kernels<gate::Forward<false>>(problem.dtype),
                      gpu, kH100, preferences_in(Choices(preferences)));
}

void expect_valid(const Problem& problem, const GpuProfile& gpu, const char* preferences) {
  const GpuPlan chosen = plan(problem, gpu, preferences);
  SCOPED_TRACE(text(problem.rows, " x ", problem.width, ": ", describe(chosen)));
  const cuda::Launch& launch = chosen.launch;
  const int threads = launch.threads_x * launch.threads_y;
  EXPECT_EQ(threads % kWarpSize, 0);
  EXPECT_LE(threads, chosen.kernel.resident_threads);
  EXPECT_LE(launch.shared_bytes, gpu.shared_bytes_per_block);
  EXPECT_TRUE(launch.cluster_size == 1 || gpu.clusters[launch.cluster_size] > 0);
  EXPECT_LE(chosen.kernel.access, problem.widest_access);
  EXPECT_GE(chosen.grid.tiles * chosen.grid.tile_width, problem.width);
  EXPECT_TRUE(chosen.kernel.loops || int64_t{launch.threads_x} * chosen.kernel.packs * kPackSize >=
                                         chosen.grid.tile_width);
  const int64_t rows_at_once = chosen.grid.row_blocks * launch.threads_y;
  EXPECT_GE(rows_at_once * (problem.backward ? 1024 : 1), problem.rows);
  EXPECT_LT(rows_at_once, problem.rows + launch.threads_y);
}

TEST(GpuPlanner, EveryPlanCoversItsProblemWithinTheBudgets) {
  for (const GpuProfile& gpu : {kAmpere, kHopper}) {
    for (int64_t width = 0; width < int64_t{1} << 33; width += width / 3 + 1) {
      for (const int64_t rows : {0, 1, 100, 1 << 22}) {
        for (const char* preferences : {"", "storage=cluster", "storage=shared", "storage=split"}) {
          for (const bool backward : {false, true}) {
            expect_valid(problem(rows, width, backward), gpu, preferences);
            expect_valid(problem(rows, width / 8 * 8, backward), gpu, preferences);
          }
        }
      }
    }
  }
}

TEST(GpuPlanner, StorageFollowsTheWidthAndTheChip) {
  EXPECT_EQ(plan(problem(4096, 4096)).storage, Storage::kRegisters);
  EXPECT_EQ(plan(problem(4096, 65536)).storage, Storage::kCluster);
  EXPECT_EQ(plan(problem(4096, 1 << 22), kAmpere).storage, Storage::kStreamed);
  EXPECT_EQ(plan(problem(2, 1 << 22)).storage, Storage::kSplit);
  EXPECT_EQ(plan(problem(4096, 65536, true), kAmpere).storage, Storage::kSplit);
}

TEST(GpuPlanner, PrefersClustersThatLeaveFewMultiprocessorsIdle) {
  for (const int64_t width : {114688, 147456, 180224}) {
    const GpuPlan chosen = plan_for_gpu(
        problem(1024, width), gpu::kernels<layer_norm::Forward>(DType::kBFloat16), kHopper, kH100);
    EXPECT_GE(kHopper.clusters[chosen.grid.tiles] * chosen.grid.tiles, 112) << describe(chosen);
  }
}

TEST(GpuPlanner, NarrowRowsShareAWarp) {
  const GpuPlan narrow = plan(problem(1 << 20, 64));
  EXPECT_LT(narrow.launch.threads_x, kWarpSize);
  EXPECT_GT(narrow.launch.threads_y, 1);
}

TEST(GpuPlanner, PrefersTheKernelThatLeavesFewestLanesIdle) {
  const GpuPlan chosen = plan(problem(1 << 20, 768));
  EXPECT_EQ(chosen.launch.threads_x * chosen.kernel.packs * kPackSize, 768);
}

TEST(GpuPlanner, GivesAFewRowsToOneBlockBackward) {
  EXPECT_EQ(plan(problem(32, 512, true)).launch.blocks, 1);
  EXPECT_GE(plan(problem(8192, 512, true)).launch.blocks, kHopper.multiprocessors);
}

TEST(GpuPlanner, KeepsBackwardFromFloodingTheCache) {
  const auto plan_of = [](DType dtype, int64_t width, const Chip& chip = kH100) {
    Problem rows = problem(1 << 16, width, true);
    rows.dtype = dtype;
    return plan_for_gpu(rows, gpu::kernels<layer_norm::Backward>(dtype), kHopper, chip);
  };
  EXPECT_GT(plan_of(DType::kBFloat16, 1024).launch.blocks, kHopper.multiprocessors);
  EXPECT_LE(plan_of(DType::kBFloat16, 2048).launch.blocks, kHopper.multiprocessors);
  EXPECT_GT(plan_of(DType::kBFloat16, 2048).grid.prefetch_rows, 0);
  EXPECT_EQ(plan_of(DType::kFloat32, 2048).grid.prefetch_rows, 0);
  EXPECT_GT(plan_of(DType::kFloat32, 2048, kH200).grid.prefetch_rows, 0);
}

TEST(GpuPlanner, TouchesAMaskOnlyWithDropout) {
  EXPECT_EQ(plan(problem(64, 512)).grid.mask, MaskAccess::kNone);
  EXPECT_EQ(plan(problem(64, 512, false, true)).grid.mask, MaskAccess::kDrawInPlace);
  EXPECT_EQ(plan(problem(64, 50, false, true)).grid.mask, MaskAccess::kDrawFirst);
  EXPECT_EQ(plan(problem(64, 50, true, true)).grid.mask, MaskAccess::kRead);
}

TEST(GpuPlanner, RotatesLargeProblemsWhoseOperandsShareASkew) {
  const auto plan_of = [](int64_t rows, int64_t width, bool shared = true) {
    Problem ragged = problem(rows, width, true);
    if (shared) ragged.skew = Skew{0, static_cast<uint32_t>(width % kPackSize)};
    return plan_for_gpu(ragged, gpu::kernels<layer_norm::Backward>(ragged.dtype), kHopper, kH100);
  };
  EXPECT_TRUE(plan_of(1 << 16, 1023).kernel.rotates);
  for (const int64_t width : {127, 1023, 4097, 50257}) {
    const GpuPlan chosen = plan_of(1 << 16, width);
    EXPECT_EQ(chosen.grid.row_blocks * chosen.launch.threads_y % kPackSize, 0) << width;
  }
  // One column more than the packs hold takes no more lanes.
  for (const int64_t width : {129, 1025}) {
    const GpuPlan chosen = plan_of(1 << 16, width);
    EXPECT_EQ(chosen.launch.threads_x * chosen.kernel.packs * kPackSize, width - 1);
  }
  EXPECT_FALSE(plan_of(1 << 16, 1023, false).kernel.rotates);
  EXPECT_FALSE(plan_of(1 << 16, 1024).kernel.rotates);
  EXPECT_TRUE(plan_of(1 << 16, 251).kernel.rotates);
  EXPECT_FALSE(plan_of(1 << 16, 250).kernel.rotates);
  EXPECT_FALSE(plan_of(64, 1023).kernel.rotates);
  EXPECT_FALSE(plan_of(1 << 20, 63).kernel.rotates);
  EXPECT_TRUE(plan_of(1 << 10, 200003).kernel.rotates);
  EXPECT_FALSE(plan_of(64, 1000001).kernel.rotates);
}

TEST(GpuPlanner, GivesSlabsToManyNarrowRowsThatFitRegistersBadly) {
  const auto plan_of = [](int64_t rows, int64_t width, bool backward, bool dense = true) {
    Problem narrow = problem(rows, width, backward, true);
    narrow.is_dense = dense;
    narrow.slab_element_bytes = backward ? 6 : 4;
    expect_valid(narrow, kAmpere, "");
    expect_valid(narrow, kAmpere, "storage=slab prefetch=1");
    return plan(narrow);
  };
  for (const bool backward : {false, true}) {
    for (const auto& [width, lanes] : {std::pair{25, 1}, {50, 1}, {110, 2}, {300, 4}, {383, 4}}) {
      const GpuPlan chosen = plan_of(1 << 20, width, backward);
      EXPECT_EQ(chosen.storage, Storage::kSlab) << width;
      EXPECT_EQ(chosen.launch.threads_x, lanes) << width;
    }
    for (const int64_t width : {7, 48, 500, 1023}) {
      EXPECT_EQ(plan_of(1 << 20, width, backward).storage, Storage::kRegisters) << width;
    }
    EXPECT_EQ(plan_of(1 << 20, 40, backward).storage == Storage::kSlab, !backward);
    EXPECT_EQ(plan_of(1 << 10, 50, backward).storage, Storage::kRegisters);
    EXPECT_EQ(plan_of(1 << 20, 50, backward, false).storage, Storage::kRegisters);
  }
}

TEST(GpuPlanner, KeepsWideRotatedRowsInSharedMemoryForward) {
  for (const auto& [width, tiles] : {std::pair{50257, 2}, {65537, 4}, {131073, 8}}) {
    Problem wide = problem(1024, width);
    wide.skew = Skew{0, 1};
    const GpuPlan chosen =
        plan_for_gpu(wide, gpu::kernels<layer_norm::Forward>(wide.dtype), kHopper, kH200);
    EXPECT_EQ(chosen.storage, Storage::kSharedCluster) << width;
    EXPECT_EQ(chosen.grid.tiles, tiles) << width;
  }
}

TEST(CpuPlanner, SharesRowsAndSplitsOnlyAFewHugeOnes) {
  const CpuPlan many = plan_for_cpu(problem(8192, 512, true), Isa::kAvx2);
  EXPECT_EQ(many.storage, Storage::kStreamed);
  EXPECT_GE(many.grid.row_blocks, 64);
  EXPECT_GE(many.grid.row_blocks * many.rows_per_block, 8192);
  EXPECT_EQ(plan_for_cpu(problem(8, 64), Isa::kAvx2).grid.row_blocks, 1);
  const CpuPlan few = plan_for_cpu(problem(2, 1000001), Isa::kAvx2);
  EXPECT_EQ(few.storage, Storage::kSplit);
  EXPECT_GE(few.grid.tiles * few.grid.tile_width, 1000001);
}

TEST(CpuPlanner, NeverExceedsTheMachinesInstructionSet) {
  EXPECT_EQ(plan_for_cpu(problem(1, 1), Isa::kAvx2, {.isa = Isa::kAvx512}).isa, Isa::kAvx2);
}

TEST(Preferences, RefuseAnUnknownChoice) {
  EXPECT_THROW(preferences_in(Choices("storage=tape")), std::invalid_argument);
  EXPECT_THROW(preferences_in(Choices("tiles=x")), std::invalid_argument);
  EXPECT_THROW(Choices("colour=red"), std::invalid_argument);
}

}  // namespace
}  // namespace fusegrad::row
