#include "fusegrad/hstu_layer.h"

#include <tuple>
#include <utility>

#include "call.h"
#include "direct_gemm.h"
#include "gemm.h"

namespace fusegrad::bindings {
namespace {

using Scale = std::optional<double>;
using InnerDType = std::optional<torch::headeronly::ScalarType>;

// Both operators take these, in this order.
#define FUSEGRAD_LAYER_ARGUMENTS(EACH)                                                          \
  EACH(const Tensor&, x), EACH(const Tensor&, in_weight), EACH(const Tensor&, out_weight),      \
      EACH(const OptionalTensor&, in_bias), EACH(const OptionalTensor&, out_bias),              \
      EACH(const OptionalTensor&, in_norm_weight), EACH(const OptionalTensor&, in_norm_bias),   \
      EACH(const OptionalTensor&, out_norm_weight), EACH(const OptionalTensor&, out_norm_bias), \
      EACH(const OptionalTensor&, position_bias), EACH(const OptionalTensor&, time_bias),       \
      EACH(const Tensor&, offsets), EACH(const OptionalTensor&, targets),                       \
      EACH(const OptionalTensor&, mask), EACH(const OptionalTensor&, time_edges),               \
      EACH(const OptionalTensor&, times), EACH(const OptionalTensor&, query_times),             \
      EACH(int64_t, max_length), EACH(int64_t, heads), EACH(int64_t, head_size),                \
      EACH(bool, production), EACH(bool, concat), EACH(bool, per_head_norm), EACH(double, eps), \
      EACH(double, alpha), EACH(Scale, scale), EACH(bool, causal), EACH(int64_t, window),       \
      EACH(int64_t, context), EACH(double, dropout_ratio), EACH(bool, recompute),               \
      EACH(bool, clears_spare_rows), EACH(InnerDType, inner_dtype)
#define FUSEGRAD_DECLARED(type, name) type name
#define FUSEGRAD_PASSED(type, name) name

std::optional<DType> dtype_of(const TorchCall& call, InnerDType dtype) {
  if (!dtype) return std::nullopt;
  switch (*dtype) {
    case torch::headeronly::ScalarType::Half: return DType::kFloat16;
    case torch::headeronly::ScalarType::BFloat16: return DType::kBFloat16;
    case torch::headeronly::ScalarType::Float: return DType::kFloat32;
    case torch::headeronly::ScalarType::Double: return DType::kFloat64;
    default:
      call.check().fail("inner_dtype must be that of x, or 16-bit beside float32, but is ",
                        torch::headeronly::toString(*dtype));
  }
}

HstuLayer describe(const TorchCall& call, FUSEGRAD_LAYER_ARGUMENTS(FUSEGRAD_DECLARED)) {
  HstuLayer op{.x = call.view("x", x),
               .in_weight = call.view("in_weight", in_weight),
               .out_weight = call.view("out_weight", out_weight),
               .in_bias = call.view("in_bias", in_bias),
               .out_bias = call.view("out_bias", out_bias),
               .in_norm_weight = call.view("in_norm_weight", in_norm_weight),
               .in_norm_bias = call.view("in_norm_bias", in_norm_bias),
               .out_norm_weight = call.view("out_norm_weight", out_norm_weight),
               .out_norm_bias = call.view("out_norm_bias", out_norm_bias),
               .attention = {.offsets = call.view("offsets", offsets),
                             .max_length = max_length,
                             .alpha = alpha,
                             .scale = scale,
                             .causal = causal,
                             .targets = call.view("targets", targets),
                             .window = window,
                             .context = context,
                             .mask = call.view_of_bools("mask", mask),
                             .position_bias = call.view("position_bias", position_bias),
                             .time_bias = call.view("time_bias", time_bias),
                             .time_edges = call.view("time_edges", time_edges),
                             .times = call.view("times", times),
                             .query_times = call.view("query_times", query_times)},
               .heads = heads,
               .head_size = head_size,
               .style = production ? HstuLayer::Style::kProduction : HstuLayer::Style::kResearch,
               .concat = concat,
               .per_head_norm = per_head_norm,
               .eps = eps,
               .dropout_ratio = dropout_ratio,
               .recompute = recompute,
               .clears_spare_rows = clears_spare_rows,
               .inner_dtype = dtype_of(call, inner_dtype)};
  op.attention.allows_tf32 = uses_tf32(call.context(), op.inner_dtype.value_or(op.x.dtype));
  return op;
}

// Cuts small blocks from a larger one, since making a tensor takes as long as a launch.
class SmallBlocks {
 public:
  explicit SmallBlocks(const Context& context) : context_(context) {}

  std::shared_ptr<void> operator()(size_t bytes) {
    if (bytes > kBytes / 2) return context_.allocate(bytes);
    if (!block_ || used_ + bytes > kBytes) {
      block_ = context_.allocate(kBytes);
      used_ = 0;
    }
    const size_t first = std::exchange(used_, used_ + round_up(bytes, kAlignment));
    return {block_, static_cast<char*>(block_.get()) + first};
  }

 private:
  static constexpr size_t kBytes = 1 << 20;
  // What cuBLAS asks of its workspace.
  static constexpr size_t kAlignment = 256;

  const Context& context_;
  std::shared_ptr<void> block_;
  size_t used_ = 0;
};

Context context_for(const TorchCall& call, const HstuLayer& op) {
  Context context = call.context();
  context.gemm_uses_tf32 = op.attention.allows_tf32;
  if (context.device == Device::kCuda) context.allocate = SmallBlocks(call.context());
  return context;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> hstu_layer_forward(
    FUSEGRAD_LAYER_ARGUMENTS(FUSEGRAD_DECLARED), const OptionalTensor& seed) {
  TorchCall call("hstu_layer", x);
  const HstuLayer op = describe(call, FUSEGRAD_LAYER_ARGUMENTS(FUSEGRAD_PASSED));
  const auto specs = infer(op);
  const Seed key = call.seed(seed, dropout_ratio);
  const Output out = call.output(specs.out);
  const Output attended = call.output(specs.saved.attended);
  const Output projected = call.output(specs.saved.projected);
  const Output activated = call.output(specs.saved.activated);
  const Context context_of_steps = context_for(call, op);
  forward(context_of_steps, direct_gemm(call, context_of_steps), op, key,
          {out.view, {attended.view, projected.view, activated.view}});
  return {out.tensor, attended.tensor, projected.tensor, activated.tensor, call.drawn_seed()};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor>
hstu_layer_backward(const Tensor& d_out, FUSEGRAD_LAYER_ARGUMENTS(FUSEGRAD_DECLARED),
                    const OptionalTensor& seed, const Tensor& attended, const Tensor& projected,
                    const Tensor& activated, const Tensor& drawn_seed, int64_t wanted) {
  TorchCall call("hstu_layer", x);
  const HstuLayer op = describe(call, FUSEGRAD_LAYER_ARGUMENTS(FUSEGRAD_PASSED));
  // Bad arguments must not cause an allocation.
  infer(op);
  const bool was_drawn = dropout_ratio > 0 && !(seed && seed->defined());
  call.check().matches("drawn_seed", call.view("drawn_seed", drawn_seed),
                       {DType::kInt64, {was_drawn ? 1 : 0}});
  const Seed key = call.seed(was_drawn ? drawn_seed : seed, dropout_ratio);
  int index = 0;
  const auto gradient_of = [&](const OptionalView& input) {
    const bool is_wanted = wants(wanted, index++);
    const bool is_weight = index == 2 || index == 3;
    if (!is_wanted || !is_weight || !input || input->strides[0] != 1) {
      return call.parameter_gradient(is_wanted, input, op.x.dtype, true);
    }
    // Autograd would copy the gradient of a transposed weight into that weight's layout.
    Output transposed = call.output(*input, {1, std::max<int64_t>(input->sizes[0], 1)});
    return OptionalResult{std::move(transposed.tensor), std::move(transposed.view)};
  };
  const OptionalResult of[] = {gradient_of(op.x),
                               gradient_of(op.in_weight),
                               gradient_of(op.out_weight),
                               gradient_of(op.in_bias),
                               gradient_of(op.out_bias),
                               gradient_of(op.in_norm_weight),
                               gradient_of(op.in_norm_bias),
                               gradient_of(op.out_norm_weight),
                               gradient_of(op.out_norm_bias),
                               gradient_of(op.attention.position_bias),
                               gradient_of(op.attention.time_bias)};
  const Context context_of_steps = context_for(call, op);
  backward(context_of_steps, direct_gemm(call, context_of_steps), op, key,
           call.view("d_out", d_out),
           {call.view("attended", attended), call.view("projected", projected),
            call.view("activated", activated)},
           {of[0].view, of[1].view, of[2].view, of[3].view, of[4].view, of[5].view, of[6].view,
            of[7].view, of[8].view, of[9].view, of[10].view});
  return {of[0].tensor, of[1].tensor, of[2].tensor, of[3].tensor, of[4].tensor, of[5].tensor,
          of[6].tensor, of[7].tensor, of[8].tensor, of[9].tensor, of[10].tensor};
}

}  // namespace

FUSEGRAD_REGISTER(hstu_layer_forward)
FUSEGRAD_REGISTER(hstu_layer_backward)

}  // namespace fusegrad::bindings
