// The gate of a feed-forward layer: SwiGLU and GEGLU.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// out = activation(gate) * up
struct Gated {
  enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh };

  TensorView gate;
  // Of the same shape and dtype.
  TensorView up;
  Activation activation = Activation::kSilu;

  // A gradient that is left out is not computed.
  struct Gradients {
    OptionalOutput d_gate{};
    OptionalOutput d_up{};
  };
};

// Validates the arguments and gives the shape and dtype of the output. Reads no data.
TensorSpec infer(const Gated& op);

void forward(const Context& context, const Gated& op, const OutputView& out);

void backward(const Context& context, const Gated& op, const TensorView& d_out,
              const Gated::Gradients& gradients);

}  // namespace fusegrad
