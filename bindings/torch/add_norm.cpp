#include "fusegrad/add_norm.h"

#include <tuple>

#include "call.h"

namespace fusegrad::bindings {
namespace {

using Four = std::tuple<Tensor, Tensor, Tensor, Tensor>;
using Five = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

NormKind kind_for(bool rms) { return rms ? NormKind::kRms : NormKind::kLayer; }

Five run_forward(bool in_place, const Tensor& x, const Tensor& residual,
                 const OptionalTensor& weight, const OptionalTensor& bias, double eps,
                 double dropout_ratio, const OptionalTensor& seed, bool rms) {
  TorchCall call("add_norm", x);
  const auto overwritten =
      in_place ? std::optional(call.output_into("residual", residual)) : std::nullopt;
  const AddNorm op{call.view("x", x),
                   call.view("residual", residual),
                   call.view("weight", weight),
                   call.view("bias", bias),
                   eps,
                   dropout_ratio,
                   kind_for(rms)};
  const auto specs = infer(op);
  const Seed key = call.seed(seed, dropout_ratio);
  const Output y = call.output(specs.y);
  const Output total = overwritten ? *overwritten : call.output(specs.total);
  const Output mean = call.output(specs.statistics.mean);
  const Output var = call.output(specs.statistics.var);
  const Output mask = call.output(specs.mask);
  forward(call.context(), op, key, {y.view, total.view, {mean.view, var.view}, mask.view});
  return {y.tensor, total.tensor, mean.tensor, var.tensor, mask.tensor};
}

Five add_norm_forward(const Tensor& x, const Tensor& residual, const OptionalTensor& weight,
                      const OptionalTensor& bias, double eps, double dropout_ratio,
                      const OptionalTensor& seed, bool rms) {
  return run_forward(false, x, residual, weight, bias, eps, dropout_ratio, seed, rms);
}

Tensor add_norm_inplace(const Tensor& x, const Tensor& residual, const OptionalTensor& weight,
                        const OptionalTensor& bias, double eps, double dropout_ratio,
                        const OptionalTensor& seed, bool rms) {
  return std::get<0>(run_forward(true, x, residual, weight, bias, eps, dropout_ratio, seed, rms));
}

Four add_norm_backward(const Tensor& d_y, const OptionalTensor& d_total, const Tensor& total,
                       const OptionalTensor& weight, const OptionalTensor& bias, const Tensor& mean,
                       const Tensor& var, const Tensor& mask, double eps, double dropout_ratio,
                       bool rms, int64_t wanted, bool parameter_dtypes) {
  const TorchCall call("add_norm", d_y);
  const AddNormBackward op{call.view("d_y", d_y),
                           call.view("d_total", d_total),
                           call.view("total", total),
                           {call.view("mean", mean), call.view("var", var)},
                           call.view("mask", mask),
                           call.view("weight", weight),
                           call.view("bias", bias),
                           eps,
                           dropout_ratio,
                           kind_for(rms)};
  const DType dtype = op.d_y.dtype;
  const auto d_x = call.output_if(wants(wanted, 0), op.d_y);
  const auto d_residual = call.output_if(wants(wanted, 1), op.total);
  const auto d_weight =
      call.parameter_gradient(wants(wanted, 2), op.weight, dtype, parameter_dtypes);
  const auto d_bias = call.parameter_gradient(wants(wanted, 3), op.bias, dtype, parameter_dtypes);
  backward(call.context(), op, {d_x.view, d_residual.view, {d_weight.view, d_bias.view}});
  return {d_x.tensor, d_residual.tensor, d_weight.tensor, d_bias.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(add_norm_forward)
FUSEGRAD_REGISTER(add_norm_inplace)
FUSEGRAD_REGISTER(add_norm_backward)

}  // namespace fusegrad::bindings
