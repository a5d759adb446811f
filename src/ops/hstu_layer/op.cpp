#include <string_view>

#include "fusegrad/hstu_layer.h"
#include "fusegrad/norm.h"
#include "ops/hstu_layer/call.h"

namespace fusegrad {
namespace {

using hstu_layer::kCheck;
using hstu_layer::Shape;

// Attention checks its own arguments, which have the same names here.
template <class Run>
void in_own_name(Run run) {
  try {
    run();
  } catch (const std::invalid_argument& error) {
    constexpr std::string_view kOther = "hstu_attention: ";
    const std::string_view message = error.what();
    if (!message.starts_with(kOther)) throw;
    kCheck.fail(message.substr(kOther.size()));
  }
}

void check_sizes(const HstuLayer& op) {
  kCheck.floating("x", op.x);
  kCheck.rank("x", op.x, 2);
  kCheck.rank("in_weight", op.in_weight, 2);
  const DType inner = op.inner_dtype.value_or(op.x.dtype);
  kCheck(is_floating(inner) && (op.x.dtype == inner || op.x.dtype == accumulation_dtype(inner)),
         "inner_dtype must be that of x, or 16-bit beside float32, but is ", inner);
  constexpr int64_t kLargest = HstuAttention::kMaxHeadSize;
  kCheck(op.heads >= 1 && op.heads <= INT32_MAX, "heads must be in [1, 2^31), but is ", op.heads);
  kCheck(op.head_size >= 0 && op.head_size <= kLargest, "head_size must be in [0, ", kLargest,
         "], but is ", op.head_size);
  const int64_t columns = op.in_weight.sizes[1];
  const int64_t value_size = columns / (2 * op.heads) - op.head_size;
  kCheck(columns % (2 * op.heads) == 0 && value_size >= 0 && value_size <= kLargest,
         "in_weight must have 2 * ", op.heads, " * (value size + ", op.head_size,
         ") columns, for a value size in [0, ", kLargest, "], but has shape ", op.in_weight.sizes);
}

void check_parameters(const HstuLayer& op, const Shape& shape) {
  const auto check = [&](const char* name, const OptionalView& view, const Dims& sizes) {
    if (!view) return;
    kCheck.shape(name, *view, sizes);
    kCheck.dtype(name, *view, shape.inner, accumulation_dtype(shape.inner));
  };
  const int64_t projected = op.in_weight.sizes[1];
  check("in_weight", op.in_weight, {shape.width, projected});
  check("out_weight", op.out_weight, {shape.gated, shape.width});
  check("in_bias", op.in_bias, {projected});
  check("out_bias", op.out_bias, {shape.width});
  check("in_norm_weight", op.in_norm_weight, {shape.width});
  check("in_norm_bias", op.in_norm_bias, {shape.width});
  const auto check_second_norm = [&](const char* name, const OptionalView& view) {
    const bool is_per_head = op.per_head_norm && view && view->sizes == Dims{op.heads};
    check(name, view, {is_per_head ? op.heads : shape.values});
  };
  check_second_norm("out_norm_weight", op.out_norm_weight);
  check_second_norm("out_norm_bias", op.out_norm_bias);
}

template <class Tensor>
void check_saved(const HstuLayer::Saved<Tensor>& saved, const HstuLayer::Saved<TensorSpec>& specs) {
  kCheck.matches("attended", saved.attended, specs.attended);
  kCheck.matches("projected", saved.projected, specs.projected);
  kCheck.matches("activated", saved.activated, specs.activated);
}

}  // namespace

HstuLayer::Outputs<TensorSpec> infer(const HstuLayer& op) {
  check_sizes(op);
  const Shape shape(op);
  check_parameters(op, shape);
  kCheck.eps(op.eps);
  kCheck.dropout_ratio(op.dropout_ratio);
  kCheck(op.attention.offsets.has_value(), "offsets must be given, but is None");
  kCheck(!op.attention.bias, "bias must be left out");
  // Only the views' shapes are read.
  const TensorView vqk{nullptr, shape.vqk(), {0, 0}};
  in_own_name([&] { infer(shape.attention(op, vqk)); });
  const TensorSpec absent{shape.inner, {0}};
  const bool activates = op.style == HstuLayer::Style::kResearch;
  return {op.x,
          {shape.matrix(shape.values), op.recompute ? absent : shape.projected(),
           op.recompute || !activates ? absent : shape.vqk()}};
}

void forward(const Context& context, const Gemm& gemm, const HstuLayer& op, Seed seed,
             const HstuLayer::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  kCheck.matches("out", outputs.out, specs.out);
  check_saved(outputs.saved, specs.saved);
  in_own_name([&] { hstu_layer::LayerCall(context, gemm, op, seed).forward(outputs); });
}

void backward(const Context& context, const Gemm& gemm, const HstuLayer& op, Seed seed,
              const TensorView& d_out, const HstuLayer::Saved<TensorView>& saved,
              const HstuLayer::Gradients& gradients) {
  const auto specs = infer(op);
  kCheck.matches("d_out", d_out, specs.out);
  check_saved(saved, specs.saved);
  for (const hstu_layer::Input& input : hstu_layer::inputs_of(op)) {
    const OptionalOutput& gradient = gradients.*input.gradient;
    if (!gradient) continue;
    if (input.view == nullptr)
      kCheck.fail(input.gradient_name, " must be left out when its input is");
    kCheck.matches(input.gradient_name, *gradient, *input.view);
  }
  in_own_name(
      [&] { hstu_layer::LayerCall(context, gemm, op, seed).backward(d_out, saved, gradients); });
}

}  // namespace fusegrad
