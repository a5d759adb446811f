// One call of the layer: the order of its steps, and how long each temporary lives.
#pragma once

#include <array>
#include <memory>

#include "core/staging.h"
#include "fusegrad/hstu_layer.h"
#include "fusegrad/norm.h"
#include "fusegrad/norm_multiply_dropout.h"
#include "ops/hstu_layer/pointwise.h"
#include "ops/hstu_layer/shape.h"

namespace fusegrad::hstu_layer {

struct Input {
  const char* name;
  const char* gradient_name;
  // Null if it is absent.
  const TensorView* view;
  OptionalOutput HstuLayer::Gradients::*gradient;
};

// Those that may have a gradient.
std::array<Input, 11> inputs_of(const HstuLayer& op);

// A tensor that, if it is a temporary, is freed with its last copy.
struct Held : OutputView {
  std::shared_ptr<Workspace> memory;

  Held() = default;
  Held(const TensorView& view) : OutputView(const_cast<void*>(view.data), view, view.strides) {}
};

// The arguments must have passed `infer`, and must outlive this object.
class LayerCall {
 public:
  LayerCall(const Context& context, const Gemm& gemm, const HstuLayer& op, Seed seed);

  void forward(const HstuLayer::Outputs<OutputView>& outputs);
  void backward(const TensorView& d_out, const HstuLayer::Saved<TensorView>& saved,
                const HstuLayer::Gradients& gradients);

 private:
  struct Normed {
    // Of the inner dtype.
    Held values;
    Held mean;
    Held var;
  };

  struct Projection {
    Held projected;
    // As attention takes them.
    Held vqk;
  };

  [[nodiscard]] Held temporary(const TensorSpec& spec) const;
  // With adjacent columns.
  [[nodiscard]] Held read_rows(const char* name, const TensorView& view);
  // Contiguous, or with `may_transpose` the transpose of that.
  [[nodiscard]] Held write(const char* name, const OutputView& view, bool may_transpose = false);

  // The views are matrices with adjacent columns, or vectors. With `clears`, spare rows are zeroed.
  void map(Pointwise::Step step, bool clears, const OutputView& result, const TensorView& first,
           const OptionalView& second = {}, const OptionalView& bias = {}) const;
  // In that dtype, with its spare rows zeroed if the layer does that. It may be `rows` itself.
  [[nodiscard]] Held cleared(const Held& rows, DType dtype) const;
  // It may be `parameter` itself.
  [[nodiscard]] Held converted(const TensorView& parameter, DType dtype) const;

  [[nodiscard]] Normed normalize(const TensorView& x) const;
  [[nodiscard]] Projection project(const Held& normed, const Held& weight, Held projected,
                                   Held activated) const;
  [[nodiscard]] NormMultiplyDropout gate_of(const TensorView& attended,
                                            const TensorView& projected) const;
  [[nodiscard]] NormMultiplyDropout::Outputs<Held> run(const NormMultiplyDropout& gate) const;

  // The gradients of `input @ weight + bias`.
  void through_product(const TensorView& input, const TensorView& weight, const TensorView& d_out,
                       const Linear::Gradients& gradients) const;
  // Backward's steps, in order. The first returns the gradient of a.
  [[nodiscard]] Held through_gate(const Held& d_out, const NormMultiplyDropout& gate,
                                  const HstuLayer::Gradients& gradients, Held& d_projected) const;
  void through_attention(const Held& d_attended, const Projection& projection,
                         const HstuLayer::Gradients& gradients, const Held& d_projected) const;
  void through_projection(const Held& x, const Held& d_out, Normed normed, const Held& weight,
                          Held d_projected, const HstuLayer::Gradients& gradients) const;

  const Context& context_;
  Gemm gemm_;
  const HstuLayer& op_;
  Seed seed_;
  Shape shape_;
  // Never 0 if spare rows are cleared, whose zeros would then normalise to NaN.
  double eps_;
  bool is_research_;
  Staging staging_;
  Sequences sequences_;
};

}  // namespace fusegrad::hstu_layer
