// Runs one or two sweeps in one launch of Hopper's kernel.
#pragma once

#include <span>

#include "ops/attention/hopper/plan.h"

namespace fusegrad::attention::hopper {

// Two sweeps are those of the queries and of the keys. The queries' one makes `tables`.
void run(const Context& context, const Problem& problem, std::span<const Sweep> sweeps,
         const TableGradients& tables, const Plan& plan);

}  // namespace fusegrad::attention::hopper
