// Contractions on the CPU that a GEMM does badly: those with a vector, which only move memory, and
// those that end sooner than a call to BLAS begins.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "core/cpu.h"
#include "fusegrad/context.h"
#include "ops/matmul/contraction.h"

namespace fusegrad::matmul::vector {

// A task takes up to `columns` of the n of one row of c, and up to `terms` of the k.
struct Plan {
  // Whether a and b are contiguous along k, rather than b along n.
  bool takes_dots = false;
  int64_t columns = 0;
  int64_t terms = 0;
  // The tasks that share a sum. Above 1, they write partial results of the accumulation type.
  int64_t parts = 1;
  double microseconds = 0;
};

std::optional<Plan> plan_for(const Contraction& problem);
void run(const Context& context, const Contraction& problem, const Plan& plan);
std::string describe(const Plan& plan);

// One task, whose `n` and `k` are its own.
struct Task {
  const void* a;
  const void* b;
  void* c;
  // Null, or one for each of `n`.
  const void* bias;
  bool c_is_wide;
  bool takes_dots;
  Axis n;
  Axis k;
};

// Built once per instruction set.
template <Isa kIsa>
void run_task(DType dtype, const Task& task);

inline constexpr int64_t kMostColumns = 2048;

}  // namespace fusegrad::matmul::vector
