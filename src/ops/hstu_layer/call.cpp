#include "ops/hstu_layer/call.h"

#include <algorithm>
#include <cfloat>
#include <utility>

#include "core/choices.h"
#include "core/copy.h"
#include "core/layout.h"
#include "fusegrad/add_norm.h"
#include "fusegrad/dropout_mask.h"
#include "fusegrad/layer_norm.h"
#include "ops/matmul/steady.h"

namespace fusegrad::hstu_layer {
namespace {

using Step = Pointwise::Step;
using Gradients = HstuLayer::Gradients;

// What each step of backward serves, from the last step to the first.
bool needs_first_norm(const Gradients& of) {
  return of.d_x || of.d_in_norm_weight || of.d_in_norm_bias;
}

bool needs_projection(const Gradients& of) {
  return needs_first_norm(of) || of.d_in_weight || of.d_in_bias;
}

bool needs_attention(const Gradients& of) {
  return needs_projection(of) || of.d_position_bias || of.d_time_bias;
}

bool needs_gate(const Gradients& of) {
  return needs_attention(of) || of.d_out_norm_weight || of.d_out_norm_bias;
}

}  // namespace

std::array<Input, 11> inputs_of(const HstuLayer& op) {
  const auto given = [](const OptionalView& view) { return view ? &*view : nullptr; };
  return {
      {{"x", "d_x", &op.x, &Gradients::d_x},
       {"in_weight", "d_in_weight", &op.in_weight, &Gradients::d_in_weight},
       {"out_weight", "d_out_weight", &op.out_weight, &Gradients::d_out_weight},
       {"in_bias", "d_in_bias", given(op.in_bias), &Gradients::d_in_bias},
       {"out_bias", "d_out_bias", given(op.out_bias), &Gradients::d_out_bias},
       {"in_norm_weight", "d_in_norm_weight", given(op.in_norm_weight),
        &Gradients::d_in_norm_weight},
       {"in_norm_bias", "d_in_norm_bias", given(op.in_norm_bias), &Gradients::d_in_norm_bias},
       {"out_norm_weight", "d_out_norm_weight", given(op.out_norm_weight),
        &Gradients::d_out_norm_weight},
       {"out_norm_bias", "d_out_norm_bias", given(op.out_norm_bias), &Gradients::d_out_norm_bias},
       {"position_bias", "d_position_bias", given(op.attention.position_bias),
        &Gradients::d_position_bias},
       {"time_bias", "d_time_bias", given(op.attention.time_bias), &Gradients::d_time_bias}}};
}

LayerCall::LayerCall(const Context& context, const Gemm& gemm, const HstuLayer& op, Seed seed)
    : context_(context),
      gemm_(matmul::steady(context, gemm)),
      op_(op),
      seed_(seed),
      shape_(op),
      eps_(op.clears_spare_rows ? std::max<double>(op.eps, FLT_MIN) : op.eps),
      is_research_(op.style == HstuLayer::Style::kResearch),
      staging_(kCheck, context),
      sequences_(read_sequences(kCheck, context, staging_, op.attention.offsets.value(),
                                shape_.rows, op.attention.max_length.value())) {
  kCheck(static_cast<bool>(gemm), "gemm must be a function, but is empty");
  // The steps read these where they lie, but no output may be written over them meanwhile.
  for (const Input& input : inputs_of(op)) {
    if (input.view != nullptr) staging_.read(input.name, *input.view, true);
  }
}

Held LayerCall::temporary(const TensorSpec& spec) const {
  auto memory = std::make_shared<Workspace>(context_);
  Held held = TensorView(memory->allocate(size_in_bytes(spec)), spec);
  held.memory = std::move(memory);
  return held;
}

Held LayerCall::read_rows(const char* name, const TensorView& view) {
  if (!has_adjacent_columns(view)) return TensorView(staging_.gather(name, view), view);
  staging_.read(name, view, true);
  return view;
}

Held LayerCall::write(const char* name, const OutputView& view, bool may_transpose) {
  const bool is_transposed =
      view.sizes.size() == 2 && may_transpose && is_contiguous(transposed_view(view));
  void* data = staging_.write(name, view, is_transposed || is_contiguous(view));
  return data == view.data && is_transposed ? TensorView(view) : TensorView(data, view);
}

void LayerCall::map(Step step, bool clears, const OutputView& result, const TensorView& first,
                    const OptionalView& second, const OptionalView& bias) const {
  if (result.numel() == 0) return;
  const auto operand = [&](const OptionalView& view) {
    if (!view) return Pointwise::Operand{};
    return Pointwise::Operand{const_cast<void*>(view->data),
                              view->sizes.size() == 2 ? view->strides[0] : 0,
                              view->dtype != shape_.inner};
  };
  const int64_t columns = result.sizes.back();
  const Pointwise pass{step,
                       shape_.inner,
                       result.numel() / columns,
                       columns,
                       operand(result),
                       operand(first),
                       operand(second),
                       operand(bias),
                       clears ? sequences_ : Sequences{}};
  if constexpr (kCudaBuilt) {
    if (context_.device == Device::kCuda) return run_on_gpu(context_, pass);
  }
  const auto kernel = with_isa(chosen_isa(), [](auto isa) { return &run_rows<isa>; });
  constexpr int64_t kElementsOfTask = 16384;
  for_each_range(context_, pass.rows, ceil_div(kElementsOfTask, columns),
                 [&](int64_t begin, int64_t end) { kernel(pass, begin, end); });
}

Held LayerCall::cleared(const Held& rows, DType dtype) const {
  if (rows.dtype == dtype && !op_.clears_spare_rows) return rows;
  Held result = temporary({dtype, rows.sizes});
  map(Step::kSum, op_.clears_spare_rows, result, rows);
  return result;
}

Held LayerCall::converted(const TensorView& parameter, DType dtype) const {
  if (parameter.dtype == dtype) return parameter;
  if (has_adjacent_columns(parameter)) {
    Held result = temporary({dtype, parameter.sizes});
    map(Step::kSum, false, result, parameter);
    return result;
  }
  if (parameter.sizes.size() == 2 && parameter.strides[0] == 1) {
    return transposed_view(converted(transposed_view(parameter), dtype));
  }
  const Held dense = temporary(parameter);
  copy(context_, dense, parameter);
  return converted(dense, dtype);
}

LayerCall::Normed LayerCall::normalize(const TensorView& x) const {
  // A float32 x is normalised before it is rounded, and its parameters must be as wide.
  const auto beside_x = [&](const OptionalView& parameter) -> std::optional<Held> {
    if (!parameter) return std::nullopt;
    return x.dtype == shape_.inner ? Held(*parameter) : converted(*parameter, x.dtype);
  };
  const auto weight = beside_x(op_.in_norm_weight);
  const auto bias = beside_x(op_.in_norm_bias);
  const TensorSpec statistic{accumulation_dtype(x.dtype), {shape_.rows}};
  Normed normed{temporary(x), temporary(statistic), temporary(statistic)};
  fusegrad::forward(context_, LayerNorm{x, {shape_.width}, weight, bias, eps_},
                    {normed.values, {normed.mean, normed.var}});
  if (x.dtype != shape_.inner) normed.values = cleared(normed.values, shape_.inner);
  return normed;
}

LayerCall::Projection LayerCall::project(const Held& normed, const Held& weight, Held projected,
                                         Held activated) const {
  if (op_.recompute) {
    projected = temporary(shape_.projected());
    if (is_research_) activated = temporary(shape_.vqk());
  }
  const Held bias = op_.in_bias ? converted(*op_.in_bias, shape_.inner) : Held();
  const Linear product{normed, transposed_view(weight),
                       op_.in_bias ? OptionalView(bias) : std::nullopt};
  fusegrad::forward(context_, gemm_, product, projected);
  if (!is_research_) return {projected, shape_.vqk_of(projected)};
  map(Step::kSilu, false, activated, shape_.vqk_of(projected));
  return {projected, activated};
}

NormMultiplyDropout LayerCall::gate_of(const TensorView& attended,
                                       const TensorView& projected) const {
  return {.x = attended,
          .u = shape_.u_of(projected),
          .weight = op_.out_norm_weight,
          .bias = op_.out_norm_bias,
          .eps = eps_,
          .dropout_ratio = op_.dropout_ratio,
          .u_activation = Activation::kSilu,
          .groups = op_.per_head_norm ? shape_.heads : 1,
          .concat_u = op_.concat,
          .concat_u_activation = Activation::kSilu,
          .concat_x = op_.concat,
          .concats_norm = is_research_};
}

NormMultiplyDropout::Outputs<Held> LayerCall::run(const NormMultiplyDropout& gate) const {
  const auto specs = infer(gate);
  NormMultiplyDropout::Outputs<Held> held{temporary(specs.y), temporary(specs.mean),
                                          temporary(specs.var), temporary(specs.mask)};
  fusegrad::forward(context_, gate, seed_, {held.y, held.mean, held.var, held.mask});
  return held;
}

void LayerCall::forward(const HstuLayer::Outputs<OutputView>& outputs) {
  const Held x = has_adjacent_columns(op_.x) ? Held(op_.x) : read_rows("x", op_.x);
  const OptionalView out_bias =
      op_.out_bias ? OptionalView(read_rows("out_bias", *op_.out_bias)) : std::nullopt;
  const Held out = write("out", outputs.out);
  const Held attended = write("attended", outputs.saved.attended);
  const Held projected = write("projected", outputs.saved.projected);
  const Held activated = write("activated", outputs.saved.activated);

  Held normed = normalize(x).values;
  // A NaN stays in its row here, but backward sums over the rows of what is saved.
  if (op_.clears_spare_rows && !op_.recompute && x.dtype == shape_.inner) {
    map(Step::kOnlyClear, true, normed, normed);
  }
  Projection projection = project(std::exchange(normed, {}), converted(op_.in_weight, shape_.inner),
                                  projected, activated);
  fusegrad::forward(context_, shape_.attention(op_, projection.vqk), shape_.in_heads(attended));
  const Held gated = run(gate_of(attended, std::exchange(projection, {}).projected)).y;
  const Held branch = x.dtype == shape_.inner ? out : temporary(shape_.matrix(shape_.width));
  fusegrad::forward(context_, gemm_, Matmul{gated, converted(op_.out_weight, shape_.inner)},
                    branch);
  map(Step::kSum, op_.clears_spare_rows, out, x, branch, out_bias);
  staging_.deliver();
}

void LayerCall::backward(const TensorView& d_out, const HstuLayer::Saved<TensorView>& saved,
                         const Gradients& gradients) {
  Held x = has_adjacent_columns(op_.x) ? Held(op_.x) : read_rows("x", op_.x);
  const Held incoming = cleared(read_rows("d_out", d_out), d_out.dtype);
  const Held attended = read_rows("attended", saved.attended);
  Projection projection{read_rows("projected", saved.projected),
                        read_rows("activated", saved.activated)};
  Gradients of;
  for (const Input& input : inputs_of(op_)) {
    const OptionalOutput& given = gradients.*input.gradient;
    if (given) of.*input.gradient = write(input.gradient_name, *given, input.view != &op_.x);
  }

  Normed normed;
  Held weight;
  if (op_.recompute || needs_projection(of)) {
    if (op_.clears_spare_rows) {
      // The first norm's backward then turns this copy into the gradient, in place.
      const Held copy = of.d_x ? Held(*of.d_x) : temporary(x);
      map(Step::kSum, true, copy, x);
      x = copy;
    }
    normed = normalize(x);
    if (op_.recompute || needs_first_norm(of)) weight = converted(op_.in_weight, shape_.inner);
  }
  if (op_.recompute) {
    projection = project(normed.values, weight, {}, {});
  } else if (!is_research_) {
    projection.vqk = shape_.vqk_of(projection.projected);
  }
  Held d_projected;
  Held d_attended =
      through_gate(incoming, gate_of(attended, projection.projected), of, d_projected);
  if (needs_attention(of)) {
    through_attention(std::exchange(d_attended, {}), std::exchange(projection, {}), of,
                      d_projected);
  }
  if (needs_projection(of)) {
    through_projection(x, incoming, std::move(normed), weight, std::move(d_projected), of);
  }
  staging_.deliver();
}

void LayerCall::through_product(const TensorView& input, const TensorView& weight,
                                const TensorView& d_out, const Linear::Gradients& gradients) const {
  const OptionalOutput d_weight =
      gradients.d_weight ? OptionalOutput(transposed_view(*gradients.d_weight)) : std::nullopt;
  // The kernel that sums the bias's gradient on its way writes the weight's in one layout only.
  const bool is_copied = d_weight && gradients.d_bias && !is_contiguous(*d_weight) &&
                         context_.device == Device::kCuda && size_of(shape_.inner) == 2;
  const Held dense = is_copied ? temporary(*d_weight) : Held();
  fusegrad::backward(
      context_, gemm_, Linear{input, transposed_view(weight)}, d_out,
      {gradients.d_input, is_copied ? OptionalOutput(dense) : d_weight, gradients.d_bias});
  if (is_copied) copy(context_, *d_weight, dense);
}

Held LayerCall::through_gate(const Held& d_out, const NormMultiplyDropout& gate,
                             const Gradients& gradients, Held& d_projected) const {
  const Held d_branch = d_out.dtype == shape_.inner ? d_out : cleared(d_out, shape_.inner);
  const bool goes_on = needs_gate(gradients);
  auto [gated, mean, var, mask] = run(gate);
  const Held d_gated = goes_on ? temporary(gated) : Held();
  const Held weight = converted(op_.out_weight, shape_.inner);
  through_product(gated, weight, d_branch,
                  {goes_on ? OptionalOutput(d_gated) : std::nullopt, gradients.d_out_weight,
                   gradients.d_out_bias});
  gated = {};
  if (!goes_on) return {};
  NormMultiplyDropout::Gradients of_gate{
      .parameters = {gradients.d_out_norm_weight, gradients.d_out_norm_bias}};
  Held d_attended;
  if (needs_attention(gradients)) of_gate.d_x = d_attended = temporary(gate.x);
  if (needs_projection(gradients)) {
    d_projected = temporary(shape_.projected());
    of_gate.d_u = shape_.u_of(d_projected);
  }
  fusegrad::backward(context_, gate, d_gated, mean, var, mask, of_gate);
  return d_attended;
}

void LayerCall::through_attention(const Held& d_attended, const Projection& projection,
                                  const Gradients& gradients, const Held& d_projected) const {
  HstuAttention::Gradients of_attention{.d_position_bias = gradients.d_position_bias,
                                        .d_time_bias = gradients.d_time_bias};
  const bool goes_on = needs_projection(gradients);
  const Held d_vqk = goes_on ? shape_.vqk_of(d_projected) : Held();
  if (goes_on) {
    const auto [d_q, d_k, d_v] = shape_.factors_of(d_vqk);
    of_attention.d_q = d_q;
    of_attention.d_k = d_k;
    of_attention.d_v = d_v;
  }
  fusegrad::backward(context_, shape_.attention(op_, projection.vqk), shape_.in_heads(d_attended),
                     of_attention);
  if (goes_on && is_research_) {
    map(Step::kSiluGradient, false, d_vqk, shape_.vqk_of(projection.projected), d_vqk);
  }
}

void LayerCall::through_projection(const Held& x, const Held& d_out, Normed normed,
                                   const Held& weight, Held d_projected,
                                   const Gradients& gradients) const {
  const bool goes_on = needs_first_norm(gradients);
  const Held d_normed = goes_on ? temporary(normed.values) : Held();
  // Without d_normed, only the weight's shape is read.
  const TensorView factor =
      goes_on ? TensorView(weight) : TensorView(nullptr, {shape_.inner, op_.in_weight.sizes});
  through_product(normed.values, factor, d_projected,
                  {goes_on ? OptionalOutput(d_normed) : std::nullopt, gradients.d_in_weight,
                   gradients.d_in_bias});
  d_projected = {};
  if (!goes_on) return;
  // With no dropout, the mask is not read.
  static constexpr uint8_t kPlaceholder = 0;
  const TensorView mask{&kPlaceholder, dropout_mask_spec(0, 0, 0)};
  const AddNormBackward norm{
      d_normed,         d_out, x, {normed.mean, normed.var}, mask, op_.in_norm_weight,
      op_.in_norm_bias, eps_};
  fusegrad::backward(context_, norm,
                     {.d_residual = gradients.d_x,
                      .parameters = {gradients.d_in_norm_weight, gradients.d_in_norm_bias}});
}

}  // namespace fusegrad::hstu_layer
