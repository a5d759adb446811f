// Chooses the kernels that make a call's results, and runs them on the context's device.
#pragma once

#include <span>
#include <string>

#include "core/staging.h"
#include "ops/attention/hopper/plan.h"

namespace fusegrad::attention {

class Passes {
 public:
  // `staging` and `q` are for the report of each plan.
  Passes(const Context& context, const Problem& problem, const Staging& staging,
         const TensorSpec& q);

  void forward(const Sweep& sweep);
  void backward(Sweep of_queries, Sweep of_keys, const OptionalOutput& d_bias,
                const TableGradients& tables);

 private:
  [[nodiscard]] std::optional<hopper::Plan> plan_for_hopper(const Sweep& sweep,
                                                            bool differentiates) const;
  void run(const Sweep& sweep);
  void run_on_hopper(std::span<const Sweep> sweeps, const TableGradients& tables,
                     const hopper::Plan& plan);
  void assert_lengths() const;
  void report(std::span<const Sweep> sweeps, const std::string& plan) const;

  const Context& context_;
  const Problem& problem_;
  const Staging& staging_;
  const TensorSpec& q_;
  // Null on the CPU.
  const GpuProfile* gpu_;
  Choices chosen_ = choices();
  bool has_run_on_hopper_ = false;
};

}  // namespace fusegrad::attention
