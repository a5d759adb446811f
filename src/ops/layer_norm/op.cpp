#include <algorithm>

#include "fusegrad/layer_norm.h"
#include "ops/layer_norm/program.h"
#include "row/call.h"
#include "row/spec.h"

namespace fusegrad {
namespace {

Check check_for(const LayerNorm& op) {
  return {op.kind == NormKind::kRms ? "rms_norm" : "layer_norm"};
}

size_t row_dims(const LayerNorm& op) { return op.input.sizes.size() - op.normalized_shape.size(); }

row::NormCall start_call(const Context& context, const LayerNorm& op) {
  return {check_for(op), context, op.input, row_dims(op), op.eps, op.kind};
}

}  // namespace

LayerNorm::Outputs<TensorSpec> infer(const LayerNorm& op) {
  const Check check = check_for(op);
  const Dims& sizes = op.input.sizes;
  const Dims& shape = op.normalized_shape;
  check.floating("input", op.input);
  check(!shape.empty() && shape.size() <= sizes.size() &&
            std::equal(shape.rbegin(), shape.rend(), sizes.rbegin()),
        "normalized_shape must be one or more trailing sizes of input ", sizes, ", but is ", shape);
  if (op.weight) check.shape("weight", *op.weight, shape);
  if (op.bias) check.shape("bias", *op.bias, shape);
  row::check_parameter_dtypes(check, op.input.dtype, op.weight, op.bias);
  check.eps(op.eps);
  return {op.input, row::statistics_spec(op.input, row_dims(op), op.kind)};
}

void forward(const Context& context, const LayerNorm& op,
             const LayerNorm::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  check_for(op).matches("y", outputs.y, specs.y);
  row::check_statistics(check_for(op), outputs.statistics, specs.statistics);

  row::NormCall call = start_call(context, op);
  layer_norm::Forward program;
  program.input = call.read("input", op.input);
  call.read_parameters(op.weight, op.bias, op.weight_offset);
  program.y = call.write("y", outputs.y);
  call.write_statistics(outputs.statistics.mean, outputs.statistics.var);
  call.run(program);
}

void backward(const Context& context, const LayerNorm& op, const TensorView& d_out,
              const Statistics<TensorView>& statistics, const LayerNorm::Gradients& gradients) {
  const Check check = check_for(op);
  const auto specs = infer(op);
  check.matches("d_out", d_out, specs.y);
  row::check_statistics(check, statistics, specs.statistics);
  if (gradients.d_input) check.matches("d_input", *gradients.d_input, op.input);
  row::check_parameter_gradients(check, op.weight, op.bias, gradients.parameters);

  row::NormCall call = start_call(context, op);
  layer_norm::Backward program;
  program.input = call.read("input", op.input);
  program.d_out = call.read("d_out", d_out);
  // No gradient depends on the bias.
  call.read_parameters(op.weight, std::nullopt, op.weight_offset);
  call.read_statistics(statistics.mean, statistics.var);
  program.d_input = call.write_if_wanted("d_input", gradients.d_input);
  call.write_parameter_gradients(gradients.parameters);
  call.run(program);
}

}  // namespace fusegrad
