// The CPU's instruction sets and threads.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "core/compiler.h"
#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// In order: a CPU that has one has those before it.
enum class Isa : uint8_t { kBaseline, kAvx2, kAvx512 };

#ifdef __x86_64__
inline constexpr Isa kBestBuiltIsa = Isa::kAvx512;
#else
inline constexpr Isa kBestBuiltIsa = Isa::kBaseline;
#endif

const char* name_of(Isa isa);
Isa parse_isa(std::string_view name);

// The best that this CPU has, but no better than the FUSEGRAD_CPU_ISA variable names.
Isa best_isa();

// Whether this is a 16-bit dtype, and the CPU is known to have no multiply for it.
bool cpu_lacks_multiply(DType dtype);

// Calls `visit` with `isa` as a compile-time constant.
template <class Visit>
auto with_isa(Isa isa, Visit visit) {
  if constexpr (kBestBuiltIsa == Isa::kAvx512) {
    if (isa == Isa::kAvx512) return visit(std::integral_constant<Isa, Isa::kAvx512>{});
    if (isa == Isa::kAvx2) return visit(std::integral_constant<Isa, Isa::kAvx2>{});
  }
  return visit(std::integral_constant<Isa, Isa::kBaseline>{});
}

// Calls `run(task)` for each task in [0, tasks), on the context's threads.
template <class Run>
void for_each_task(const Context& context, int64_t tasks, Run run) {
  const auto run_range = [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) run(task);
  };
  if (tasks > 1 && context.parallel_for) {
    context.parallel_for(tasks, run_range);
  } else {
    run_range(0, tasks);
  }
}

// Calls `run(begin, end)` for each piece of [0, count), all but the last of them `step` long.
template <class Run>
void for_each_range(const Context& context, int64_t count, int64_t step, Run run) {
  for_each_task(context, ceil_div(count, step),
                [&](int64_t task) { run(task * step, lesser((task + 1) * step, count)); });
}

}  // namespace fusegrad
