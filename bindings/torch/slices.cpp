#include "fusegrad/slices.h"

#include <optional>
#include <string>
#include <vector>

#include "call.h"

namespace fusegrad::bindings {
namespace {

using Bound = std::optional<int64_t>;

Tensor slice_backward(const Tensor& grad, const IntList& input_sizes, int64_t dim, Bound start,
                      Bound end, int64_t step) {
  const TorchCall call("slice_backward", grad);
  const TensorView view = call.view("grad", grad);
  const Slice op{{view.dtype, input_sizes}, dim, {start, end, step}};
  call.check().matches("grad", view, infer(op));
  const Output d_input = call.output(op.input);
  backward(call.context(), op, view, d_input.view);
  return d_input.tensor;
}

void slice_backward_out(const Tensor& grad, const IntList& input_sizes, int64_t dim, Bound start,
                        Bound end, int64_t step, const Tensor& out) {
  const TorchCall call("slice_backward", grad);
  const Output d_input = call.output_into("out", out);
  const TensorView view = call.view("grad", grad);
  backward(call.context(), Slice{{view.dtype, input_sizes}, dim, {start, end, step}}, view,
           d_input.view);
}

Tensor slices_backward(const std::vector<Tensor>& grads, const IntList& input_sizes, int64_t dim,
                       const IntList& starts, const IntList& ends, const IntList& steps) {
  const Check check{"slices"};
  const size_t count = grads.size();
  check(count > 0, "grads must have at least one tensor, but has none");
  check(starts.size() == count && ends.size() == count && steps.size() == count,
        "each list of bounds must have as many entries as grads, ", count, ", but they have ",
        Dims{std::ssize(starts), std::ssize(ends), std::ssize(steps)});
  const TorchCall call(check.op, grads[0]);
  Slices op{{call.view("grad 0", grads[0]).dtype, input_sizes}, dim};
  std::vector<OptionalView> views;
  for (size_t i = 0; i < count; ++i) {
    views.emplace_back(call.view(("grad " + std::to_string(i)).c_str(), grads[i]));
    op.ranges.push_back({starts[i], ends[i], steps[i]});
  }
  infer(op);
  const Output d_input = call.output(op.input);
  backward(call.context(), op, views, d_input.view);
  return d_input.tensor;
}

}  // namespace

FUSEGRAD_REGISTER(slice_backward)
FUSEGRAD_REGISTER(slice_backward_out)
FUSEGRAD_REGISTER(slices_backward)

}  // namespace fusegrad::bindings
