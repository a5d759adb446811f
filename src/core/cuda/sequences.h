// What GPU kernels do about bad offsets.
#pragma once

#include "core/cuda/simt.h"
#include "core/sequences.h"

namespace fusegrad::cuda {

// Calls `visit(index)` for this thread's share of [0, count), in a launch of `blocks` blocks.
template <class Visit>
FUSEGRAD_DEVICE void for_own_share(int64_t count, int64_t blocks, Visit visit) {
  const int threads = threads_x() * threads_y();
  int64_t index = int64_t{block_index()} * threads + thread_y() * threads_x() + thread_x();
  FUSEGRAD_NO_UNROLL
  for (; index < count; index += blocks * threads) visit(index);
}

// Every thread of the launch calls it.
FUSEGRAD_DEVICE void assert_offsets(const Sequences& sequences, int64_t blocks) {
  if (!sequences.is_jagged()) return;
  for_own_share(sequences.count + 1, blocks, [&](int64_t index) {
    if (!sequences.allows(sequences.offset(greater<int64_t>(index - 1, 0)),
                          sequences.offset(index))) {
      fail_assertion("offsets fall, pass the last row, or give a length above the maximum");
    }
  });
}

}  // namespace fusegrad::cuda
