#include "fusegrad/add_norm.h"
#include "fusegrad/dropout_mask.h"
#include "ops/add_norm/program.h"
#include "row/call.h"
#include "row/spec.h"

namespace fusegrad {
namespace {

constexpr Check kCheck{"add_norm"};

// Forward and backward each have a tensor like x and one like the residual.
template <class Op>
AddNorm::Outputs<TensorSpec> infer_from(const Op& op, const char* branch_name,
                                        const TensorSpec& branch, const char* stream_name,
                                        const TensorSpec& stream) {
  kCheck.floating(branch_name, branch);
  kCheck(!branch.sizes.empty(), branch_name, " must have at least one dimension, but has shape []");
  kCheck.shape(stream_name, stream, branch.sizes);
  kCheck.dtype(stream_name, stream, branch.dtype, accumulation_dtype(branch.dtype));
  const int64_t width = branch.sizes.back();
  if (op.weight) kCheck.shape("weight", *op.weight, {width});
  if (op.bias) kCheck.shape("bias", *op.bias, {width});
  row::check_parameter_dtypes(kCheck, branch.dtype, op.weight, op.bias);
  kCheck.eps(op.eps);
  kCheck.dropout_ratio(op.dropout_ratio);
  const auto statistics = row::statistics_spec(branch, branch.sizes.size() - 1, op.kind);
  return {branch, stream, statistics,
          dropout_mask_spec(statistics.var.numel(), width, op.dropout_ratio)};
}

template <bool kWide>
void run_forward(const Context& context, const AddNorm& op, Seed seed,
                 const AddNorm::Outputs<OutputView>& outputs) {
  row::NormCall call(kCheck, context, op.x, op.x.sizes.size() - 1, op.eps, op.kind);
  add_norm::Forward<kWide> program;
  program.x = call.read("x", op.x);
  program.residual = call.read<row::Matrix<kWide>>("residual", op.residual);
  call.read_parameters(op.weight, op.bias);
  program.total = call.write<row::Matrix<kWide>>("total", outputs.total);
  program.y = call.write("y", outputs.y);
  call.write_statistics(outputs.statistics.mean, outputs.statistics.var);
  call.write_mask(outputs.mask, op.dropout_ratio, seed);
  call.run(program);
}

template <bool kWide>
void run_backward(const Context& context, const AddNormBackward& op,
                  const AddNormBackward::Gradients& gradients) {
  using Stream = row::Matrix<kWide>;
  row::NormCall call(kCheck, context, op.d_y, op.d_y.sizes.size() - 1, op.eps, op.kind);
  add_norm::Backward<kWide> program;
  program.total = call.read<Stream>("total", op.total);
  program.d_y = call.read("d_y", op.d_y);
  if (op.d_total) program.d_total = call.read<Stream>("d_total", *op.d_total);
  call.read_parameters(op.weight, std::nullopt);
  call.read_statistics(op.statistics.mean, op.statistics.var);
  call.read_mask(op.mask, op.dropout_ratio);
  program.d_x = call.write_if_wanted("d_x", gradients.d_x);
  program.d_residual = call.write_if_wanted<Stream>("d_residual", gradients.d_residual);
  call.write_parameter_gradients(gradients.parameters);
  call.run(program);
}

}  // namespace

AddNorm::Outputs<TensorSpec> infer(const AddNorm& op) {
  return infer_from(op, "x", op.x, "residual", op.residual);
}

void forward(const Context& context, const AddNorm& op, Seed seed,
             const AddNorm::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  kCheck.matches("y", outputs.y, specs.y);
  kCheck.matches("total", outputs.total, specs.total);
  row::check_statistics(kCheck, outputs.statistics, specs.statistics);
  kCheck.matches("mask", outputs.mask, specs.mask);
  const bool wide = op.residual.dtype != op.x.dtype;
  (wide ? run_forward<true> : run_forward<false>)(context, op, seed, outputs);
}

void backward(const Context& context, const AddNormBackward& op,
              const AddNormBackward::Gradients& gradients) {
  const auto specs = infer_from(op, "d_y", op.d_y, "total", op.total);
  if (op.d_total) kCheck.matches("d_total", *op.d_total, op.total);
  row::check_statistics(kCheck, op.statistics, specs.statistics);
  kCheck.matches("mask", op.mask, specs.mask);
  if (gradients.d_x) kCheck.matches("d_x", *gradients.d_x, op.d_y);
  if (gradients.d_residual) kCheck.matches("d_residual", *gradients.d_residual, op.total);
  row::check_parameter_gradients(kCheck, op.weight, op.bias, gradients.parameters);
  const bool wide = op.total.dtype != op.d_y.dtype;
  (wide ? run_backward<true> : run_backward<false>)(context, op, gradients);
}

}  // namespace fusegrad
