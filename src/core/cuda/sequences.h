// What GPU kernels do about bad offsets.
#pragma once

#include "core/cuda/simt.h"
#include "core/sequences.h"

namespace fusegrad::cuda {

// For `index` up to and including the count of sequences.
FUSEGRAD_DEVICE void assert_offset(const Sequences& sequences, int64_t index) {
  if (!sequences.allows(sequences.offset(greater<int64_t>(index - 1, 0)),
                        sequences.offset(index))) {
    fail_assertion("offsets fall, pass the last row, or give a length above the maximum");
  }
}

// Every thread of a launch of `blocks` blocks calls it.
FUSEGRAD_DEVICE void assert_offsets(const Sequences& sequences, int64_t blocks) {
  if (!sequences.is_jagged()) return;
  const int threads = threads_x() * threads_y();
  int64_t index = int64_t{block_index()} * threads + thread_y() * threads_x() + thread_x();
  FUSEGRAD_NO_UNROLL
  for (; index <= sequences.count; index += blocks * threads) assert_offset(sequences, index);
}

}  // namespace fusegrad::cuda
