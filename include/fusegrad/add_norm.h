// The step between two blocks of a transformer:
//   total = dropout(x) + residual, and y = norm(total) over the last dimension.
#pragma once

#include "fusegrad/context.h"
#include "fusegrad/norm.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

struct AddNorm {
  TensorView x;
  // Of x's shape. This and the parameters have x's dtype, or float32 beside a 16-bit x.
  TensorView residual;
  OptionalView weight{};
  OptionalView bias{};
  double eps = 1e-5;
  double dropout_ratio = 0;
  NormKind kind = NormKind::kLayer;

  template <class Tensor>
  struct Outputs {
    // Of x's dtype. It is the norm of `total` as rounded and stored.
    Tensor y;
    // Of the residual's dtype. Pass the residual's own memory to work in place.
    Tensor total;
    Statistics<Tensor> statistics;
    // See dropout_mask.h.
    Tensor mask;
  };
};

// Backward needs neither x nor the residual.
struct AddNormBackward {
  TensorView d_y;
  // Absent if no gradient arrives on `total`.
  OptionalView d_total;
  // What forward wrote.
  TensorView total;
  Statistics<TensorView> statistics;
  TensorView mask;
  // As forward had them.
  OptionalView weight{};
  OptionalView bias{};
  double eps = 1e-5;
  double dropout_ratio = 0;
  NormKind kind = NormKind::kLayer;

  // A gradient that is left out is not computed. With no dropout and one dtype, the first two
  // are equal, and one is enough.
  struct Gradients {
    OptionalOutput d_x{};
    OptionalOutput d_residual{};
    ParameterGradients parameters{};
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
AddNorm::Outputs<TensorSpec> infer(const AddNorm& op);

void forward(const Context& context, const AddNorm& op, Seed seed,
             const AddNorm::Outputs<OutputView>& outputs);

void backward(const Context& context, const AddNormBackward& op,
              const AddNormBackward::Gradients& gradients);

}  // namespace fusegrad
