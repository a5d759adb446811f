// One CPU task of a row sum.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "ops/matmul/sum_rows.h"

namespace fusegrad::matmul {

// The sums that a task holds in the L1 cache.
inline constexpr int64_t kMostTaskColumns = 2048;

// Reads `fold` adjacent rows, a power of two, as one of at most `kMostTaskColumns` elements.
// Built once per instruction set.
template <Isa kIsa>
void sum_task(const SumRows& task, int64_t fold);

}  // namespace fusegrad::matmul
