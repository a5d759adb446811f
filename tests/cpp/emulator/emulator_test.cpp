// The emulator is worth having only if it exposes the faults it is for.
#include <gtest/gtest.h>

#include "emulator/simt.h"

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

TEST(Emulator, ReportsADivergentBarrier) {
  EXPECT_THROW(launch({}, handle_of<&divergent_barrier>(), {1, 64}, 32), std::runtime_error);
}

TEST(Emulator, ReportsAKernelThatDoesNotAwaitEarlierOnes) {
  EXPECT_THROW(launch({}, handle_of<&hasty>(), {1, 32}), std::runtime_error);
}

}  // namespace
}  // namespace fusegrad::cuda
