#include "fusegrad/dropout_mask.h"
#include "fusegrad/norm_multiply_dropout.h"
#include "ops/norm_multiply_dropout/program.h"
#include "row/call.h"
#include "row/spec.h"

namespace fusegrad {
namespace {

constexpr Check kCheck{"norm_multiply_dropout"};

int count_parts(const NormMultiplyDropout& op) {
  return 1 + static_cast<int>(op.concat_u) + static_cast<int>(op.concat_x);
}

void check_parameter_shape(const char* name, const OptionalView& parameter, int64_t width,
                           int64_t groups) {
  if (!parameter) return;
  const Dims& sizes = parameter->sizes;
  kCheck(sizes.size() == 1 && (sizes[0] == width || sizes[0] == groups), name, " must have shape [",
         width, "], a value per column, or [", groups, "], a value per group, but has ", sizes);
}

row::NormCall start_call(const Context& context, const NormMultiplyDropout& op) {
  return {kCheck, context, op.x, op.x.sizes.size() - 1, op.eps, NormKind::kLayer, op.groups};
}

gate::Operands read_inputs(row::NormCall& call, const NormMultiplyDropout& op) {
  gate::Operands operands;
  operands.x = call.read("x", op.x);
  operands.u = call.read("u", op.u);
  call.read_parameters(op.weight, op.bias);
  return operands;
}

// `whole` is y or its gradient.
void divide_into_parts(gate::Operands& operands, const row::NormCall& call,
                       const NormMultiplyDropout& op, row::Rows whole) {
  int index = 0;
  const auto next = [&](Activation activation) {
    const gate::Part part{call.part(whole, index), index, activation};
    ++index;
    return part;
  };
  if (op.concat_u) operands.u_part = next(op.concat_u_activation);
  if (op.concat_x) operands.x_part = next(Activation::kNone);
  operands.x_part_is_normed = op.concat_x && op.concats_norm;
  operands.gate_part = next(op.u_activation);
}

}  // namespace

NormMultiplyDropout::Outputs<TensorSpec> infer(const NormMultiplyDropout& op) {
  kCheck.floating("x", op.x);
  kCheck(!op.x.sizes.empty(), "x must have at least one dimension, but has shape []");
  kCheck.matches("u", op.u, op.x);
  const int64_t width = op.x.sizes.back();
  kCheck(op.groups >= 1 && width % op.groups == 0,
         "groups must be a positive divisor of the width ", width, ", but is ", op.groups);
  check_parameter_shape("weight", op.weight, width, op.groups);
  check_parameter_shape("bias", op.bias, width, op.groups);
  row::check_parameter_dtypes(kCheck, op.x.dtype, op.weight, op.bias);
  kCheck.eps(op.eps);
  kCheck.dropout_ratio(op.dropout_ratio);

  TensorSpec y = op.x;
  y.sizes.back() *= count_parts(op);
  TensorSpec statistic{accumulation_dtype(op.x.dtype), {y.sizes.begin(), y.sizes.end() - 1}};
  const TensorSpec mask = dropout_mask_spec(statistic.numel(), y.sizes.back(), op.dropout_ratio);
  if (op.groups > 1) statistic.sizes.push_back(op.groups);
  return {y, statistic, statistic, mask};
}

void forward(const Context& context, const NormMultiplyDropout& op, Seed seed,
             const NormMultiplyDropout::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  kCheck.matches("y", outputs.y, specs.y);
  kCheck.matches("mean", outputs.mean, specs.mean);
  kCheck.matches("var", outputs.var, specs.var);
  kCheck.matches("mask", outputs.mask, specs.mask);

  row::NormCall call = start_call(context, op);
  gate::Operands operands = read_inputs(call, op);
  divide_into_parts(operands, call, op, call.write("y", outputs.y));
  call.write_statistics(outputs.mean, outputs.var);
  call.write_mask(outputs.mask, op.dropout_ratio, seed, count_parts(op));
  if (count_parts(op) > 1) {
    call.run(gate::Forward<true>{operands});
  } else {
    call.run(gate::Forward<false>{operands});
  }
}

void backward(const Context& context, const NormMultiplyDropout& op, const TensorView& d_out,
              const TensorView& mean, const TensorView& var, const TensorView& mask,
              const NormMultiplyDropout::Gradients& gradients) {
  const auto specs = infer(op);
  kCheck.matches("d_out", d_out, specs.y);
  kCheck.matches("mean", mean, specs.mean);
  kCheck.matches("var", var, specs.var);
  kCheck.matches("mask", mask, specs.mask);
  if (gradients.d_x) kCheck.matches("d_x", *gradients.d_x, op.x);
  if (gradients.d_u) kCheck.matches("d_u", *gradients.d_u, op.u);
  row::check_parameter_gradients(kCheck, op.weight, op.bias, gradients.parameters);

  row::NormCall call = start_call(context, op);
  gate::Operands operands = read_inputs(call, op);
  divide_into_parts(operands, call, op, call.read("d_out", d_out));
  call.read_statistics(mean, var);
  call.read_mask(mask, op.dropout_ratio, count_parts(op));
  const row::Rows d_x = call.write_if_wanted("d_x", gradients.d_x);
  const row::Rows d_u = call.write_if_wanted("d_u", gradients.d_u);
  call.write_parameter_gradients(gradients.parameters);
  if (count_parts(op) > 1) {
    call.run(gate::Backward<true>{operands, {}, d_x, d_u});
  } else {
    call.run(gate::Backward<false>{operands, {}, d_x, d_u});
  }
}

}  // namespace fusegrad
