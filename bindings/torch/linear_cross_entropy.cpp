#include "fusegrad/linear_cross_entropy.h"

#include <tuple>

#include "call.h"
#include "direct_gemm.h"
#include "gemm.h"

namespace fusegrad::bindings {
namespace {

constexpr const char* kName = "linear_cross_entropy";

LinearCrossEntropy loss_of(const TorchCall& call, const Tensor& input, const Tensor& linear_weight,
                           const Tensor& target, const OptionalTensor& linear_bias,
                           const OptionalTensor& weight, int64_t reduction, int64_t ignore_index,
                           double label_smoothing, double logit_scale,
                           std::optional<double> softcap, int64_t ahead) {
  call.check()(0 <= reduction && reduction <= 3, "reduction must be in [0, 3], but is ", reduction);
  return {.input = call.view("input", input),
          .linear_weight = call.view("linear_weight", linear_weight),
          .target = call.view("target", target),
          .linear_bias = call.view("linear_bias", linear_bias),
          .weight = call.view("weight", weight),
          .result = static_cast<LinearCrossEntropy::Result>(reduction),
          .ignore_index = ignore_index,
          .label_smoothing = label_smoothing,
          .logit_scale = logit_scale,
          .softcap = softcap,
          .ahead = {wants(ahead, 0), wants(ahead, 1), wants(ahead, 2)}};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> linear_cross_entropy_forward(
    const Tensor& input, const Tensor& linear_weight, const Tensor& target,
    const OptionalTensor& linear_bias, const OptionalTensor& weight, int64_t reduction,
    int64_t ignore_index, double label_smoothing, double logit_scale, std::optional<double> softcap,
    int64_t ahead) {
  const TorchCall call(kName, input);
  const auto op = loss_of(call, input, linear_weight, target, linear_bias, weight, reduction,
                          ignore_index, label_smoothing, logit_scale, softcap, ahead);
  const auto specs = infer(op);
  const Output loss = call.output(specs.loss);
  const Output summaries = call.output(specs.saved.summaries);
  const Output of_input = call.output(specs.saved.input_slopes);
  const Output of_weight = call.output(specs.saved.weight_slopes);
  const Output of_bias = call.output(specs.saved.bias_slopes);
  const Output unit = call.output(specs.saved.unit);
  const Context context = for_products(call.context(), op.input.dtype);
  forward(context, direct_gemm(call, context), op,
          {loss.view, {summaries.view, of_input.view, of_weight.view, of_bias.view, unit.view}});
  return {loss.tensor,      summaries.tensor, of_input.tensor,
          of_weight.tensor, of_bias.tensor,   unit.tensor};
}

std::tuple<Tensor, Tensor, Tensor> linear_cross_entropy_backward(
    const Tensor& d_loss, const Tensor& summaries, const Tensor& input_slopes,
    const Tensor& weight_slopes, const Tensor& bias_slopes, const Tensor& unit, const Tensor& input,
    const Tensor& linear_weight, const Tensor& target, const OptionalTensor& linear_bias,
    const OptionalTensor& weight, int64_t reduction, int64_t ignore_index, double label_smoothing,
    double logit_scale, std::optional<double> softcap, int64_t ahead, int64_t wanted) {
  const TorchCall call(kName, input);
  const auto op = loss_of(call, input, linear_weight, target, linear_bias, weight, reduction,
                          ignore_index, label_smoothing, logit_scale, softcap, ahead);
  const auto d_input = call.output_if(wants(wanted, 0), op.input);
  const auto d_weight = call.output_if(wants(wanted, 1), op.linear_weight);
  const auto d_bias =
      call.parameter_gradient(wants(wanted, 2), op.linear_bias, op.input.dtype, true);
  const Context context = for_products(call.context(), op.input.dtype);
  backward(context, direct_gemm(call, context), op, call.view("d_loss", d_loss),
           {call.view("summaries", summaries), call.view("input_slopes", input_slopes),
            call.view("weight_slopes", weight_slopes), call.view("bias_slopes", bias_slopes),
            call.view("unit", unit)},
           {d_input.view, d_weight.view, d_bias.view});
  return {d_input.tensor, d_weight.tensor, d_bias.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(linear_cross_entropy_forward)
FUSEGRAD_REGISTER(linear_cross_entropy_backward)

}  // namespace fusegrad::bindings
