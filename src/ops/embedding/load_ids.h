// How GPU kernels read ids, and what they do about one outside the table.
#pragma once

#include "core/cuda/simt.h"
#include "ops/embedding/operands.h"

namespace fusegrad::embedding::gpu {

FUSEGRAD_DEVICE void report_bad_id() { cuda::fail_assertion("an id is outside the table"); }

// Other threads run on for a while after an assert, so a bad id becomes 0.
template <int kCount>
FUSEGRAD_DEVICE void check_ids(const Ids& ids, int64_t (&values)[kCount]) {
  bool all_allowed = true;
  FUSEGRAD_UNROLL
  for (int64_t& id : values) {
    all_allowed &= ids.allows(id);
    id = ids.allows(id) ? id : 0;
  }
  if (!all_allowed) report_bad_id();
}

// The same for ids that may have gaps, each of which becomes `in_gap`.
template <int kCount>
FUSEGRAD_DEVICE void check_ids(const Ids& ids, int64_t (&values)[kCount], int64_t in_gap) {
  bool all_allowed = true;
  FUSEGRAD_UNROLL
  for (int64_t& id : values) {
    all_allowed &= ids.allows(id) || ids.is_gap(id);
    id = ids.allows(id) ? id : ids.is_gap(id) ? in_gap : 0;
  }
  if (!all_allowed) report_bad_id();
}

// Calls `read` with the ids as an array of their own type, so that its loads share one branch.
template <class Read>
FUSEGRAD_DEVICE void with_array(const Ids& ids, Read read) {
  if (ids.is_int64) {
    read(static_cast<const int64_t*>(ids.data));
  } else {
    read(static_cast<const int32_t*>(ids.data));
  }
}

// Reads the ids at `position(0)`, `position(1)` and so on. One past the end counts as 0.
template <int kCount, class Position>
FUSEGRAD_DEVICE void load_ids(const Ids& ids, int64_t end, int64_t (&values)[kCount],
                              Position position) {
  with_array(ids, [&](const auto* data) {
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = position(i) < end ? data[position(i)] : 0;
  });
}

}  // namespace fusegrad::embedding::gpu
