// The CPU's tasks. Each takes one tile of its own rows, with all of their heads.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "ops/attention/bias_pass.h"

namespace fusegrad::attention::cpu {

// The own rows lie along the vectors' lanes, and a word has a bit for each.
inline constexpr int kOwnRows = 32;
inline constexpr int kWalkedRows = 48;

struct Task {
  Sequence sequence;
  int first;
  // Null unless the task also sums the gradient of a bias.
  const BiasPass* bias_pass;
  Share share;
};

// In elements of the accumulation type.
FUSEGRAD_INLINE int64_t scratch_size(const Problem& problem, const Sweep& sweep) {
  const int64_t widths = sweep.walked.scoring.width + sweep.walked.values.width;
  return widths * (2 * int64_t{problem.heads} * kOwnRows + kWalkedRows);
}

// Built once per instruction set. `scratch` is aligned to 64 bytes.
template <Isa kIsa>
void run_task(const Problem& problem, const Sweep& sweep, const Task& task, void* scratch);

void run(const Context& context, const Problem& problem, const Sweep& sweep);
// The sweep owns queries. Its own sums, if it has any, are made on the way.
void run(const Context& context, const Problem& problem, const Sweep& sweep, const BiasPass& pass);

}  // namespace fusegrad::attention::cpu
