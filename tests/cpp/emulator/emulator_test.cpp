// The emulator is worth having only if it exposes the faults it is for.
#include <gtest/gtest.h>

#include <vector>

#include "core/cuda/tiles.h"

namespace fusegrad::cuda {
namespace {

void pass_to_first_thread(bool with_barrier, int* out) {
  await_earlier_kernels();
  auto* shared = reinterpret_cast<int*>(shared_memory());
  if (thread_x() == threads_x() - 1) *shared = 42;
  if (with_barrier) sync_block();
  if (thread_x() == 0) *out = *shared;
}

void divergent_barrier(int below) {
  await_earlier_kernels();
  if (thread_x() < below) sync_block();
}

void hasty() {}

enum class Wait : uint8_t { kNone, kCopy, kLoad, kProduct, kLast };

// Multiplies a tile of ones by itself, and adds a copied number. It makes one wait too late.
void work_in_background(TileMap ones, const float* number, Wait late, float* out) {
  await_earlier_kernels();
  auto* tile = reinterpret_cast<Tile*>(aligned_shared_memory());
  auto& loaded = *reinterpret_cast<MBarrier*>(tile + 1);
  auto* copy = reinterpret_cast<float*>(&loaded + 1) + thread_x();
  if (thread_x() == 0) {
    loaded.open(1);
    loaded.arrive_expecting(1);
    tma_load(tile, ones, {}, loaded);
  }
  cp_async<4>(copy, number);
  sync_block();
  if (late != Wait::kCopy) cp_async_wait();
  if (late != Wait::kLoad) loaded.wait(0);
  float dots[32]{};
  wgmma_fence();
  dot_lines<BFloat16, 1>(dots, tile, tile);
  wgmma_commit();
  if (late != Wait::kProduct && late != Wait::kLast) wgmma_wait<0>();
  if (thread_x() == 0) *out = dots[0] + *copy;
  sync_block();
  cp_async_wait();
  loaded.wait(0);
  if (late != Wait::kLast) wgmma_wait<0>();
}

float result_with_late(Wait wait) {
  const std::vector<BFloat16> ones(size_t{kTileSize} * kTileSize, narrow<BFloat16>(1));
  const TileMap map =
      map_tiles({ones.data(), {kTileSize, kTileSize, 1, 1, 1}, {1, kTileSize, 8, 8, 8}});
  const float number = 0.5;
  float out = 0;
  launch({}, handle_of<&work_in_background>(), {1, kWarpgroupThreads, 1, sizeof(Tile) + 1024}, map,
         &number, wait, &out);
  return out;
}

int passed(bool with_barrier, bool reversed) {
  int out = 0;
  emulator::settings().reversed = reversed;
  launch({}, handle_of<&pass_to_first_thread>(), {1, 64, 1, sizeof(int)}, with_barrier, &out);
  emulator::settings() = {};
  return out;
}

TEST(Emulator, ExposesAMissingBarrier) {
  EXPECT_EQ(passed(true, false), 42);
  EXPECT_EQ(passed(true, true), 42);
  EXPECT_NE(passed(false, false), passed(false, true));
}

TEST(Emulator, ExposesAMissingWait) {
  EXPECT_EQ(result_with_late(Wait::kNone), 64.5F);
  for (const Wait wait : {Wait::kCopy, Wait::kLoad, Wait::kProduct}) {
    EXPECT_NE(result_with_late(wait), 64.5F);
  }
  EXPECT_THROW(result_with_late(Wait::kLast), std::runtime_error);
}

TEST(Emulator, ReportsADivergentBarrier) {
  EXPECT_THROW(launch({}, handle_of<&divergent_barrier>(), {1, 64}, 32), std::runtime_error);
}

TEST(Emulator, ReportsAKernelThatDoesNotAwaitEarlierOnes) {
  EXPECT_THROW(launch({}, handle_of<&hasty>(), {1, 32}), std::runtime_error);
}

}  // namespace
}  // namespace fusegrad::cuda
