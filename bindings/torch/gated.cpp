#include "fusegrad/gated.h"

#include <tuple>

#include "call.h"

namespace fusegrad::bindings {
namespace {

Gated gated_of(const TorchCall& call, const Tensor& gate, const Tensor& up, int64_t activation) {
  call.check()(0 <= activation && activation <= static_cast<int>(Gated::Activation::kGeluTanh),
               "activation must be 0, 1 or 2, but is ", activation);
  return {call.view("gate", gate), call.view("up", up), static_cast<Gated::Activation>(activation)};
}

Tensor gated_forward(const Tensor& gate, const Tensor& up, int64_t activation) {
  const TorchCall call("gated", gate);
  const Gated op = gated_of(call, gate, up, activation);
  const Output out = call.output(infer(op));
  forward(call.context(), op, out.view);
  return out.tensor;
}

std::tuple<Tensor, Tensor> gated_backward(const Tensor& d_out, const Tensor& gate, const Tensor& up,
                                          int64_t activation, int64_t wanted) {
  const TorchCall call("gated", gate);
  const Gated op = gated_of(call, gate, up, activation);
  const auto d_gate = call.output_if(wants(wanted, 0), op.gate);
  const auto d_up = call.output_if(wants(wanted, 1), op.gate);
  backward(call.context(), op, call.view("d_out", d_out), {d_gate.view, d_up.view});
  return {d_gate.tensor, d_up.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(gated_forward)
FUSEGRAD_REGISTER(gated_backward)

}  // namespace fusegrad::bindings
