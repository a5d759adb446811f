// The gate of an HSTU layer:
//   y = dropout(cat([concat_u_activation(u)?, x?, u_activation(u) * layer_norm(x)]))
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/norm.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

enum class Activation : uint8_t { kNone, kSilu, kSigmoid };

struct NormMultiplyDropout {
  // Floating point, of one shape and dtype. The norm is over the last dimension.
  TensorView x;
  TensorView u;
  // 1-D, a value per column or per group; x's dtype, or float32 beside a 16-bit x.
  OptionalView weight{};
  OptionalView bias{};
  double eps = 1e-5;
  double dropout_ratio = 0;
  Activation u_activation = Activation::kNone;
  // Each of this many equal parts of a row is normalised by itself.
  int64_t groups = 1;
  bool concat_u = false;
  Activation concat_u_activation = Activation::kNone;
  bool concat_x = false;
  // Whether that part is layer_norm(x) instead.
  bool concats_norm = false;

  template <class Tensor>
  struct Outputs {
    Tensor y;
    // float32 (float64 for float64), a value per row and group. The variance is biased.
    Tensor mean;
    Tensor var;
    // See dropout_mask.h.
    Tensor mask;
  };

  // A gradient that is left out is not computed.
  struct Gradients {
    OptionalOutput d_x{};
    OptionalOutput d_u{};
    ParameterGradients parameters{};
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
NormMultiplyDropout::Outputs<TensorSpec> infer(const NormMultiplyDropout& op);

void forward(const Context& context, const NormMultiplyDropout& op, Seed seed,
             const NormMultiplyDropout::Outputs<OutputView>& outputs);

// `mean`, `var` and `mask` are what forward wrote.
void backward(const Context& context, const NormMultiplyDropout& op, const TensorView& d_out,
              const TensorView& mean, const TensorView& var, const TensorView& mask,
              const NormMultiplyDropout::Gradients& gradients);

}  // namespace fusegrad
