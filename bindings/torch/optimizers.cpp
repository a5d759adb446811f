#include "fusegrad/optimizers.h"

#include "call.h"

namespace fusegrad::bindings {
namespace {

using Tensors = std::vector<Tensor>;

// How a parameter's gradient comes.
enum class Form : uint8_t { kDense, kRepeatingRows, kDistinctRows };

// A sparse tensor's indices are [1, count], which Python would take long to reshape.
TensorView flat_rows(const TorchCall& call, const Tensor& rows) {
  TensorView view = call.view("rows", rows);
  if (view.sizes.size() != 2 || view.sizes[0] != 1) return view;
  return {view.data, {view.dtype, {view.sizes[1]}}, {view.strides[1]}};
}

// `facts` has three numbers for each parameter: its form, its number and its first row. `rows` has
// a tensor for each that is not dense. `means` and `betas` are AdamW's, and empty for Adagrad.
// NOLINTNEXTLINE(readability-identifier-naming): the underscore keeps the operator private.
void _optimizer_step(const Tensors& weights, const Tensors& grads, const Tensors& rows,
                     const Tensors& steps, const Tensors& squares, const Tensors& means,
                     const IntList& facts, double lr, const OptionalTensor& lr_tensor,
                     const std::vector<double>& betas, double eps, double weight_decay,
                     int64_t seed) {
  if (weights.empty()) return;
  const bool is_adam = !betas.empty();
  const TorchCall call(is_adam ? "LazyAdamW" : "RowwiseAdagrad", weights[0]);
  const size_t count = weights.size();
  call.check()(grads.size() == count && steps.size() == count && squares.size() == count &&
                   means.size() == (is_adam ? count : 0) && facts.size() == 3 * count &&
                   (!is_adam || betas.size() == 2),
               "the lists must describe the same parameters");
  std::vector<TrainedParameter> parameters(count);
  for (size_t i = 0, sparse = 0; i < count; ++i) {
    TrainedParameter& parameter = parameters[i];
    const auto form = static_cast<Form>(facts[3 * i]);
    parameter.weight = call.output_into("weight", weights[i]).view;
    parameter.grad = call.view("grad", grads[i]);
    if (form != Form::kDense) parameter.rows = flat_rows(call, rows.at(sparse++));
    parameter.are_rows_distinct = form == Form::kDistinctRows;
    parameter.step = call.output_into("step", steps[i]).view;
    parameter.squares = call.output_into(is_adam ? "exp_avg_sq" : "sum", squares[i]).view;
    if (is_adam) parameter.mean = call.output_into("exp_avg", means[i]).view;
    parameter.number = facts[3 * i + 1];
    parameter.first_row = facts[3 * i + 2];
  }
  const StepOptions options{lr, call.view("lr", lr_tensor), eps, weight_decay, seed};
  if (is_adam) return step(call.context(), LazyAdamW{options, betas[0], betas[1]}, parameters);
  step(call.context(), RowwiseAdagrad{options}, parameters);
}

}  // namespace

FUSEGRAD_REGISTER(_optimizer_step)

}  // namespace fusegrad::bindings
