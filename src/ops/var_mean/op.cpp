#include <algorithm>
#include <cmath>

#include "core/layout.h"
#include "core/staging.h"
#include "fusegrad/var_mean.h"
#include "ops/var_mean/arrangement.h"
#include "ops/var_mean/columns.h"
#include "row/call.h"

namespace fusegrad {
namespace {

using var_mean::Shape;
using var_mean::Sink;

constexpr Check kCheck{"var_mean"};
// Shorter runs than this waste the row engine's lanes, and are reduced as columns.
constexpr int64_t kShortestRow = 16;

std::vector<bool> reduced_dims(const VarMean& op) {
  const auto rank = std::ssize(op.input.sizes);
  // As in PyTorch, a scalar accepts dimensions 0 and -1.
  const int64_t limit = std::max<int64_t>(rank, 1);
  std::vector<bool> reduced(limit, op.dims.empty());
  for (const int64_t dim : op.dims) {
    kCheck.dim(dim, limit);
    kCheck(!reduced[(dim + limit) % limit], "dim must name each dimension once, but is ", op.dims);
    reduced[(dim + limit) % limit] = true;
  }
  reduced.resize(rank);
  return reduced;
}

// One call's passes over its input. The op must outlive it.
class Reduction {
 public:
  Reduction(const Context& context, const VarMean& op)
      : staging(kCheck, context),
        arrangement(var_mean::arrange(op.input, reduced_dims(op))),
        input(arrangement.of_input(op.input)),
        count(static_cast<double>(arrangement.shape.strided * arrangement.shape.inner)),
        inverse_divisor(1 / std::max(count - op.correction, 0.0)),
        context_(context) {}

  [[nodiscard]] bool goes_along_rows() const {
    const Shape& shape = arrangement.shape;
    return shape.strided == 1 || shape.inner >= kShortestRow;
  }

  // The row engine reads rows with any stride; the other passes need no gaps.
  void stage_input(bool contiguous) {
    const bool usable = !contiguous || is_contiguous(input);
    const void* data = staging.read("input", input, usable);
    if (!usable) input = {data, input};
  }

  void reduce_into(const Sink& sink) {
    Shape rest = arrangement.shape;
    int64_t slice_rows = 1;
    if (goes_along_rows()) {
      rest.inner = 1;
    } else {
      slice_rows = rows_of_a_slice();
      rest.strided = ceil_div(rest.strided, slice_rows);
    }
    const bool one_pass = rest.strided == 1 && rest.inner == 1;
    const Sink first = one_pass ? sink : moments_for(rest.numel());
    if (goes_along_rows()) {
      row::NormCall call(kCheck, context_, input, arrangement.row_dims, 0);
      call.run(var_mean::AlongRows{{}, call.read("input", input), first});
    } else {
      run(var_mean::DownColumns{input.data, arrangement.shape, slice_rows, rest.strided, first});
    }
    if (!one_pass) run(var_mean::Merge{first.moments, rest, sink});
  }

  Sink moments_for(int64_t results) {
    const int64_t bytes =
        input.dtype == DType::kFloat64 ? sizeof(row::Moments<double>) : sizeof(row::Moments<float>);
    return {.moments = staging.allocate(results * bytes)};
  }

  template <class Pass>
  void run(const Pass& pass) const {
    if constexpr (kCudaBuilt) {
      if (context_.device == Device::kCuda) return var_mean::gpu::run(context_, input.dtype, pass);
    }
    var_mean::cpu::run(context_, input.dtype, pass);
  }

  Staging staging;
  var_mean::Arrangement arrangement;
  TensorView input;
  double count;
  double inverse_divisor;

 private:
  [[nodiscard]] int64_t rows_of_a_slice() const {
    if constexpr (kCudaBuilt) {
      if (context_.device == Device::kCuda) {
        return var_mean::gpu::slice_rows(arrangement.shape, cuda::profile(context_));
      }
    }
    return var_mean::cpu::slice_rows(arrangement.shape);
  }

  const Context& context_;
};

OutputView writable(const TensorView& view) {
  return {const_cast<void*>(view.data), view, view.strides};
}

}  // namespace

VarMean::Outputs<TensorSpec> infer(const VarMean& op) {
  kCheck.floating("input", op.input);
  const std::vector<bool> reduced = reduced_dims(op);
  TensorSpec result{op.input.dtype};
  for (size_t dim = 0; dim < reduced.size(); ++dim) {
    if (!reduced[dim] || op.keepdim) result.sizes.push_back(reduced[dim] ? 1 : op.input.sizes[dim]);
  }
  return {result, result};
}

void forward(const Context& context, const VarMean& op,
             const VarMean::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  kCheck.matches("var", outputs.var, specs.var);
  kCheck.matches("mean", outputs.mean, specs.mean);
  if (specs.var.numel() == 0) return;

  Reduction reduction(context, op);
  reduction.stage_input(!reduction.goes_along_rows());
  const OutputView var = writable(reduction.arrangement.of_results(outputs.var));
  const OutputView mean = writable(reduction.arrangement.of_results(outputs.mean));
  reduction.reduce_into({.var = reduction.staging.write_contiguous("var", var),
                         .mean = reduction.staging.write_contiguous("mean", mean),
                         .count = reduction.count,
                         .inverse_divisor = reduction.inverse_divisor});
  reduction.staging.deliver();
}

void backward(const Context& context, const VarMean& op, const OptionalView& d_var,
              const OptionalView& d_mean, const OutputView& d_input) {
  const auto specs = infer(op);
  if (d_var) kCheck.matches("d_var", *d_var, specs.var);
  if (d_mean) kCheck.matches("d_mean", *d_mean, specs.mean);
  kCheck.matches("d_input", d_input, op.input);
  if (op.input.numel() == 0) return;

  Reduction reduction(context, op);
  const var_mean::Arrangement& arrangement = reduction.arrangement;
  const TensorView var_gradient = d_var ? arrangement.of_results(*d_var) : TensorView();
  const TensorView mean_gradient = d_mean ? arrangement.of_results(*d_mean) : TensorView();
  const OutputView out = writable(arrangement.of_input(d_input));
  const auto slopes = [&](auto& reader) {
    return var_mean::Slopes{d_var ? reader.read_contiguous("d_var", var_gradient) : nullptr,
                            d_mean ? reader.read_contiguous("d_mean", mean_gradient) : nullptr,
                            1 / reduction.count, reduction.inverse_divisor};
  };
  // The mean that forward gave was rounded, so both ways take the moments afresh. The row
  // engine's arithmetic would turn an infinite slope into NaN.
  if (d_var && arrangement.shape.strided == 1 && std::isfinite(reduction.inverse_divisor)) {
    row::NormCall call(kCheck, context, reduction.input, arrangement.row_dims, 0);
    const row::Rows input = call.read("input", reduction.input);
    const var_mean::Slopes per_row = slopes(call);
    return call.run(var_mean::RowGradient{{}, input, call.write("d_input", out), per_row});
  }
  reduction.stage_input(true);
  const Sink moments = reduction.moments_for(d_var ? specs.var.numel() : 0);
  const var_mean::Gradient pass{.input = reduction.input.data,
                                .shape = arrangement.shape,
                                .moments = moments.moments,
                                .slopes = slopes(reduction.staging),
                                .d_input = reduction.staging.write_contiguous("d_input", out)};
  if (d_var) reduction.reduce_into(moments);
  reduction.run(pass);
  reduction.staging.deliver();
}

}  // namespace fusegrad
