// Which problems the tensor-core kernels take, how, and in about what time.
#pragma once

#include <optional>
#include <string>

#include "core/choices.h"
#include "ops/matmul/machine.h"
#include "ops/matmul/product.h"
#include "ops/matmul/tiled/kernels.h"

namespace fusegrad::matmul::tiled {

// Where a sum goes, if anywhere: a dense tensor of the factors' dtype, or of float32.
struct Result {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

// The passes lack their tile maps and their `Parts`, which `run` supplies.
struct ReducePlan {
  Reduce pass;
  cuda::TiledTensor a;
  cuda::TiledTensor b;
  double microseconds = 0;
};

struct BackwardPlan {
  Backward pass;
  cuda::TiledTensor g;
  cuda::TiledTensor x;
  cuda::TiledTensor d_x;
  cuda::TiledTensor w;
  Result d_w;
  // Whether w is the product's b, so that a sum of g's rows is a linear layer's bias gradient.
  bool w_is_b = false;
  double microseconds = 0;
};

// With `sums_rows`, the plan also gives the sums of a's rows.
std::optional<ReducePlan> plan_reduce(const Contraction& problem, bool sums_rows,
                                      const Machine& machine, const Choices& chosen = {});

// For both gradients of a product whose five tensors are placed.
std::optional<BackwardPlan> plan_backward(const Product& product, const Machine& machine,
                                          const Choices& chosen = {});

void run(const Context& context, const Contraction& problem, const ReducePlan& plan,
         Result row_sums);
void run(const Context& context, DType dtype, const BackwardPlan& plan, Result d_bias);

std::string describe(const ReducePlan& plan);
std::string describe(const BackwardPlan& plan);

}  // namespace fusegrad::matmul::tiled
