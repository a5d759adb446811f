// The variance and mean over any dimensions.
#pragma once

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

struct VarMean {
  TensorView input;
  // Negative ones count from the end; none means all.
  Dims dims{};
  // The squared distances of n values are divided by max(n - correction, 0).
  double correction = 1;
  bool keepdim = false;

  // Both have the input's dtype.
  template <class Tensor>
  struct Outputs {
    Tensor var;
    Tensor mean;
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
VarMean::Outputs<TensorSpec> infer(const VarMean& op);

void forward(const Context& context, const VarMean& op,
             const VarMean::Outputs<OutputView>& outputs);

// An absent gradient counts as zero. It is quickest when `d_input` has the input's strides.
void backward(const Context& context, const VarMean& op, const OptionalView& d_var,
              const OptionalView& d_mean, const OutputView& d_input);

}  // namespace fusegrad
