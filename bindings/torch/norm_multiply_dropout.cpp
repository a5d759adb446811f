#include "fusegrad/norm_multiply_dropout.h"

#include <string>
#include <tuple>

#include "call.h"

namespace fusegrad::bindings {
namespace {

using Name = std::optional<std::string>;
using Results = std::tuple<Tensor, Tensor, Tensor, Tensor>;

Activation activation(const TorchCall& call, const char* argument, const Name& name) {
  if (!name) return Activation::kNone;
  call.check()(*name == "silu" || *name == "sigmoid", argument,
               " must be None, 'silu' or 'sigmoid', but is '", *name, "'");
  return *name == "silu" ? Activation::kSilu : Activation::kSigmoid;
}

NormMultiplyDropout describe(const TorchCall& call, const Tensor& x, const Tensor& u,
                             const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                             double dropout_ratio, const Name& u_activation, int64_t groups,
                             bool concat_u, const Name& concat_u_activation, bool concat_x) {
  return {call.view("x", x),
          call.view("u", u),
          call.view("weight", weight),
          call.view("bias", bias),
          eps,
          dropout_ratio,
          activation(call, "u_activation", u_activation),
          groups,
          concat_u,
          activation(call, "concat_u_activation", concat_u_activation),
          concat_x};
}

Results norm_multiply_dropout_forward(const Tensor& x, const Tensor& u,
                                      const OptionalTensor& weight, const OptionalTensor& bias,
                                      double eps, double dropout_ratio, const OptionalTensor& seed,
                                      const Name& u_activation, int64_t groups, bool concat_u,
                                      const Name& concat_u_activation, bool concat_x) {
  TorchCall call("norm_multiply_dropout", x);
  const auto op = describe(call, x, u, weight, bias, eps, dropout_ratio, u_activation, groups,
                           concat_u, concat_u_activation, concat_x);
  const auto specs = infer(op);
  const Seed key = call.seed(seed, dropout_ratio);
  const Output y = call.output(specs.y);
  const Output mean = call.output(specs.mean);
  const Output var = call.output(specs.var);
  const Output mask = call.output(specs.mask);
  forward(call.context(), op, key, {y.view, mean.view, var.view, mask.view});
  return {y.tensor, mean.tensor, var.tensor, mask.tensor};
}

Results norm_multiply_dropout_backward(const Tensor& d_out, const Tensor& x, const Tensor& u,
                                       const OptionalTensor& weight, const OptionalTensor& bias,
                                       const Tensor& mean, const Tensor& var, const Tensor& mask,
                                       double eps, double dropout_ratio, const Name& u_activation,
                                       int64_t groups, bool concat_u,
                                       const Name& concat_u_activation, bool concat_x,
                                       int64_t wanted, bool parameter_dtypes) {
  const TorchCall call("norm_multiply_dropout", x);
  const auto op = describe(call, x, u, weight, bias, eps, dropout_ratio, u_activation, groups,
                           concat_u, concat_u_activation, concat_x);
  const auto d_x = call.output_if(wants(wanted, 0), op.x);
  const auto d_u = call.output_if(wants(wanted, 1), op.u);
  const auto d_weight =
      call.parameter_gradient(wants(wanted, 2), op.weight, op.x.dtype, parameter_dtypes);
  const auto d_bias =
      call.parameter_gradient(wants(wanted, 3), op.bias, op.x.dtype, parameter_dtypes);
  backward(call.context(), op, call.view("d_out", d_out), call.view("mean", mean),
           call.view("var", var), call.view("mask", mask),
           {d_x.view, d_u.view, {d_weight.view, d_bias.view}});
  return {d_x.tensor, d_u.tensor, d_weight.tensor, d_bias.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(norm_multiply_dropout_forward)
FUSEGRAD_REGISTER(norm_multiply_dropout_backward)

}  // namespace fusegrad::bindings
