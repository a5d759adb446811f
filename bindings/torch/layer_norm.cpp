#include "fusegrad/layer_norm.h"

#include <tuple>

#include "call.h"

namespace fusegrad::bindings {
namespace {

using Results = std::tuple<Tensor, Tensor, Tensor>;

const char* name_for(bool rms) { return rms ? "rms_norm" : "layer_norm"; }

LayerNorm describe(const TorchCall& call, const Tensor& input, const IntList& normalized_shape,
                   const OptionalTensor& weight, const OptionalTensor& bias, double eps, bool rms,
                   double weight_offset) {
  return {call.view("input", input),
          normalized_shape,
          call.view("weight", weight),
          call.view("bias", bias),
          eps,
          rms ? NormKind::kRms : NormKind::kLayer,
          weight_offset};
}

Results layer_norm_forward(const Tensor& input, const OptionalTensor& weight,
                           const OptionalTensor& bias, const IntList& normalized_shape, double eps,
                           bool rms, double weight_offset) {
  const TorchCall call(name_for(rms), input);
  const auto op = describe(call, input, normalized_shape, weight, bias, eps, rms, weight_offset);
  const auto specs = infer(op);
  const Output y = call.output(specs.y);
  const Output mean = call.output(specs.statistics.mean);
  const Output var = call.output(specs.statistics.var);
  forward(call.context(), op, {y.view, {mean.view, var.view}});
  return {y.tensor, mean.tensor, var.tensor};
}

Results layer_norm_backward(const Tensor& d_out, const Tensor& input, const OptionalTensor& weight,
                            const OptionalTensor& bias, const Tensor& mean, const Tensor& var,
                            const IntList& normalized_shape, double eps, bool rms,
                            double weight_offset, int64_t wanted, bool parameter_dtypes) {
  const TorchCall call(name_for(rms), input);
  const auto op = describe(call, input, normalized_shape, weight, bias, eps, rms, weight_offset);
  const DType dtype = op.input.dtype;
  const auto d_input = call.output_if(wants(wanted, 0), op.input);
  const auto d_weight =
      call.parameter_gradient(wants(wanted, 1), op.weight, dtype, parameter_dtypes);
  const auto d_bias = call.parameter_gradient(wants(wanted, 2), op.bias, dtype, parameter_dtypes);
  backward(call.context(), op, call.view("d_out", d_out),
           {call.view("mean", mean), call.view("var", var)},
           {d_input.view, {d_weight.view, d_bias.view}});
  return {d_input.tensor, d_weight.tensor, d_bias.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(layer_norm_forward)
FUSEGRAD_REGISTER(layer_norm_backward)

}  // namespace fusegrad::bindings
