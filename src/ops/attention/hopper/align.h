// TMA reads only vectors that start on a multiple of 16 bytes, which heads of 25 or 50 do not.
// To copy them first takes under half as long as to use the other kernel.
#pragma once

#include "core/staging.h"
#include "ops/attention/sweep.h"

namespace fusegrad::attention::hopper {

// Replaces the sweep's inputs that do not suit TMA by copies that do, in one launch.
void align_inputs(const Context& context, const Problem& problem, Staging& staging, Sweep& sweep);

}  // namespace fusegrad::attention::hopper
