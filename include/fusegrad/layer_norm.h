// Layer norm and RMS norm over the trailing dimensions of a tensor.
#pragma once

#include "fusegrad/context.h"
#include "fusegrad/norm.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// y = (input - mean) / sqrt(var + eps) * (weight + weight_offset) + bias
struct LayerNorm {
  TensorView input;
  // The trailing sizes of `input`, and the shape of each parameter.
  Dims normalized_shape;
  // Of the input's dtype, or float32 beside a 16-bit input.
  OptionalView weight{};
  OptionalView bias{};
  double eps = 1e-5;
  NormKind kind = NormKind::kLayer;
  // Has no effect without a weight.
  double weight_offset = 0;

  template <class Tensor>
  struct Outputs {
    Tensor y;
    Statistics<Tensor> statistics;
  };

  // A gradient that is left out is not computed.
  struct Gradients {
    OptionalOutput d_input{};
    ParameterGradients parameters{};
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
LayerNorm::Outputs<TensorSpec> infer(const LayerNorm& op);

void forward(const Context& context, const LayerNorm& op,
             const LayerNorm::Outputs<OutputView>& outputs);

void backward(const Context& context, const LayerNorm& op, const TensorView& d_out,
              const Statistics<TensorView>& statistics, const LayerNorm::Gradients& gradients);

}  // namespace fusegrad
