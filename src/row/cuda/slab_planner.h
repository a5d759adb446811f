// How rows would lie in slabs (see row/slab.h), and whether they should.
#pragma once

#include <optional>
#include <span>

#include "row/plan.h"

namespace fusegrad::row {

// Slabs take longer to start, as rotated rows do.
inline bool repays_slow_start(const Problem& problem) {
  return problem.rows * problem.width >= int64_t{1} << 22;
}

// It has the kernel and the block's shape, but not yet the number of blocks.
std::optional<GpuPlan> plan_slabs(const Problem& problem, std::span<const GpuKernel> kernels,
                                  const GpuProfile& gpu, const Preferences& preferences);

bool slabs_are_quicker(const Problem& problem, const GpuProfile& gpu, const GpuPlan& slabs,
                       const GpuPlan& registers);

}  // namespace fusegrad::row
