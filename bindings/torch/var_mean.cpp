#include "fusegrad/var_mean.h"

#include <tuple>

#include "call.h"

namespace fusegrad::bindings {
namespace {

std::tuple<Tensor, Tensor> var_mean_forward(const Tensor& input, const IntList& dims,
                                            double correction, bool keepdim) {
  const TorchCall call("var_mean", input);
  const VarMean op{call.view("input", input), dims, correction, keepdim};
  const auto specs = infer(op);
  const Output var = call.output(specs.var);
  const Output mean = call.output(specs.mean);
  forward(call.context(), op, {var.view, mean.view});
  return {var.tensor, mean.tensor};
}

Tensor var_mean_backward(const Tensor& input, const OptionalTensor& d_var,
                         const OptionalTensor& d_mean, const IntList& dims, double correction,
                         bool keepdim) {
  const TorchCall call("var_mean", input);
  const VarMean op{call.view("input", input), dims, correction, keepdim};
  // With the input's order of strides, both are walked in step.
  const auto as_input = std::nullopt;
  const Output d_input = call.output_into(
      "d_input",
      dispatch("aten::empty_like", "", input, as_input, as_input, as_input, as_input, as_input));
  backward(call.context(), op, call.view("d_var", d_var), call.view("d_mean", d_mean),
           d_input.view);
  return d_input.tensor;
}

}  // namespace

FUSEGRAD_REGISTER(var_mean_forward)
FUSEGRAD_REGISTER(var_mean_backward)

}  // namespace fusegrad::bindings
