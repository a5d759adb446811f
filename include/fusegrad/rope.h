// The rotary position embedding of queries and keys.
#pragma once

#include <optional>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// The first R channels x of each head become x * cos + cat(-x[R/2:], x[:R/2]) * sin.
struct Rope {
  // [B, heads, N, D], of one dtype. They may differ in their heads.
  TensorView q;
  OptionalView k;
  // [B or 1, N, R], with R even and at most D. Of the dtype of q, or float32 beside 16 bits.
  TensorView cos;
  TensorView sin;
  // The outputs', in place of that of `cos`: that of q, or 16 bits from float32.
  std::optional<DType> dtype{};
  // Applies the transposed map, which takes the outputs' gradients to those of q and k.
  bool transposed = false;

  template <class Tensor>
  struct Outputs {
    Tensor q;
    std::optional<Tensor> k{};
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
Rope::Outputs<TensorSpec> infer(const Rope& op);

void forward(const Context& context, const Rope& op, const Rope::Outputs<OutputView>& outputs);

// The gradients of `cos` and `sin`.
struct RopeTablesBackward {
  TensorView d_q_out;
  TensorView q;
  // Both or neither.
  OptionalView d_k_out;
  OptionalView k;
  TensorSpec cos;

  // A gradient that is left out is not computed.
  struct Gradients {
    OptionalOutput d_cos{};
    OptionalOutput d_sin{};
  };
};

void backward(const Context& context, const RopeTablesBackward& op,
              const RopeTablesBackward::Gradients& gradients);

}  // namespace fusegrad
