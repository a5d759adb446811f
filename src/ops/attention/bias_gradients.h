// Divides the bias passes into tasks, runs them, and sums their copies.
#pragma once

#include "core/workspace.h"
#include "ops/attention/bias_pass.h"
#include "ops/attention/plan.h"

namespace fusegrad::attention {

// The gradients are contiguous, and not empty.
class BiasGradients {
 public:
  // On the CPU the first pass also makes the sum of the queries' `sweep`, and takes it out of that.
  BiasGradients(const Context& context, const Problem& problem, Sweep& sweep);

  void of_tables(const OptionalOutput& d_position, const OptionalOutput& d_time);
  void of_dense(const OutputView& d_bias);

 private:
  [[nodiscard]] Division start_division(bool is_per_head) const;
  void choose_slots(Division& division, int64_t rows, int64_t elements) const;
  void allocate(Copies& copies, const Division& division);
  void run(const BiasPass& pass);
  void add_up(const Copies& copies, const Division& division, const OutputView& out,
              int64_t first = 0) const;

  const Context& context_;
  const Problem& problem_;
  Sweep& sweep_;
  Workspace workspace_;
  // Null on the CPU.
  const GpuProfile* gpu_;
};

}  // namespace fusegrad::attention
