// What the warpgroups of a kernel on sm_90 share: their lanes' places, and rings of stages.
#pragma once

#include "core/cuda/tiles.h"

namespace fusegrad::cuda {

FUSEGRAD_DEVICE int lane() { return thread_x() % kWarpSize; }

// A thread's place in its warp's 16 rows of a product. The compiler cannot tell that two of these
// are the same. Or it would keep each address that follows from one in a register, for all tasks.
struct Lane {
  int index = unhoisted(thread_x()) & (kWarpSize - 1);

  [[nodiscard]] FUSEGRAD_DEVICE int row(int value) const { return index / 4 + value / 2 % 2 * 8; }
  [[nodiscard]] FUSEGRAD_DEVICE int column(int value) const {
    return value / 4 * 8 + index % 4 * 2 + value % 2;
  }
};

// Tells the compiler that the warp agrees on it, so that what follows stays in uniform registers.
FUSEGRAD_DEVICE int uniform(int value) { return shuffle_from(value, 0); }

// Every thread that has used a stage arrives for itself. compute-sanitizer cannot follow one lane
// that arrives for its warp.
template <int kStages>
class Ring {
 public:
  FUSEGRAD_DEVICE void open(int stage, int writers, int readers) {
    filled_[stage].open(writers);
    emptied_[stage].open(readers);
  }

  // The loader's whole warp calls it. In the first round it does not wait.
  FUSEGRAD_DEVICE MBarrier& claim(const Turn& turn) {
    emptied_[turn.stage].wait(turn.round - 1);
    return filled_[turn.stage];
  }

  FUSEGRAD_DEVICE void await(const Turn& turn) { filled_[turn.stage].wait(turn.round); }

  FUSEGRAD_DEVICE void release(const Turn& turn) { emptied_[turn.stage].arrive(); }

 private:
  MBarrier filled_[kStages];
  MBarrier emptied_[kStages];
};

}  // namespace fusegrad::cuda
