#include "fusegrad/jagged.h"

#include "call.h"

namespace fusegrad::bindings {
namespace {

template <class Op>
Tensor run(const TorchCall& call, const Op& op) {
  const Output out = call.output(infer(op));
  forward(call.context(), op, out.view);
  return out.tensor;
}

Tensor jagged_pad(const Tensor& values, const Tensor& offsets, int64_t max_length, double fill) {
  const TorchCall call("pad", values);
  return run(call,
             Pad{call.view("values", values), call.view("offsets", offsets), max_length, fill});
}

Tensor jagged_unpad(const Tensor& dense, const Tensor& offsets, int64_t total) {
  const TorchCall call("unpad", dense);
  return run(call, Unpad{call.view("dense", dense), call.view("offsets", offsets), total});
}

}  // namespace

FUSEGRAD_REGISTER(jagged_pad)
FUSEGRAD_REGISTER(jagged_unpad)

}  // namespace fusegrad::bindings
