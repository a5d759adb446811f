// One call of a product or of its backward: stages the tensors, plans, and runs the plans.
#pragma once

#include <utility>
#include <vector>

#include "core/staging.h"
#include "fusegrad/matmul.h"
#include "ops/matmul/plan.h"

namespace fusegrad::matmul {

// The arguments have been validated, and every view must outlive this object.
class ProductCall {
 public:
  struct Named {
    const char* name;
    const char* gradient_name;
    const Factor& factor;
  };

  ProductCall(Check check, const Context& context, const Gemm& gemm, Named a, Named b,
              bool b_is_transposed);

  void forward(const OptionalView& bias, const OutputView& out);
  void backward(const Factor& grad, const OptionalOutput& d_a, const OptionalOutput& d_b,
                const OptionalOutput& d_bias);

 private:
  void read(Role role, const char* name, const Factor& factor);
  void* write(Role role, const char* name, const OutputView& view);
  void compute_repeats_once(Role result, Role first, Role second, bool keeps_columns = false);
  void deliver();
  [[nodiscard]] bool has_no_terms() const;
  void run(const char* name, const Contraction& problem, const Plan& plan,
           tiled::Result row_sums = {});
  void report(const char* name, const std::string& plan) const;

  const Context& context_;
  const Gemm& gemm_;
  Named a_;
  Named b_;
  Staging staging_;
  Product product_;
  Machine machine_;
  // Results that repeat, and the roles that hold their distinct elements.
  std::vector<std::pair<OutputView, Role>> repeating_;
};

}  // namespace fusegrad::matmul
