// Bit i of `conjugated` stands for the conjugate bit of argument i.
#include "fusegrad/matmul.h"

#include <tuple>
#include <utility>

#include "core/layout.h"
#include "gemm.h"

namespace fusegrad::bindings {
namespace {

// Bit i of each stands for gradient i.
struct GradientOptions {
  int64_t wanted;
  // Its last two dimensions are exchanged in memory.
  int64_t transposed;
  // It is float32, if its operand has 16 bits.
  int64_t wide;

  [[nodiscard]] OptionalResult output(const TorchCall& call, TensorSpec spec, int index) const {
    if (wants(wide, index) && size_of(spec.dtype) == 2) spec.dtype = DType::kFloat32;
    const bool exchanges = wants(transposed, index) && spec.sizes.size() > 1;
    if (!wants(wanted, index) || !exchanges) return call.output_if(wants(wanted, index), spec);
    Dims sizes = spec.sizes;
    std::swap(sizes.back(), sizes.end()[-2]);
    Dims strides = contiguous_strides(sizes);
    std::swap(strides.back(), strides.end()[-2]);
    Output result = call.output(spec, std::move(strides));
    return {std::move(result.tensor), std::move(result.view)};
  }
};

template <class Op>
Tensor run_forward(const TorchCall& call, const Op& op) {
  const Output out = call.output(infer(op));
  forward(for_products(call.context(), out.view.dtype), pytorch_gemm(call), op, out.view);
  return out.tensor;
}

Tensor matmul_forward(const Tensor& a, const Tensor& b, int64_t conjugated) {
  const TorchCall call("matmul", a);
  return run_forward(call, Matmul{{call.view("a", a), wants(conjugated, 0)},
                                  {call.view("b", b), wants(conjugated, 1)}});
}

std::tuple<Tensor, Tensor> matmul_backward(const Tensor& grad, const Tensor& a, const Tensor& b,
                                           int64_t wanted, int64_t transposed, int64_t conjugated,
                                           int64_t wide) {
  const TorchCall call("matmul", a);
  const Matmul op{{call.view("a", a), wants(conjugated, 1)},
                  {call.view("b", b), wants(conjugated, 2)}};
  const GradientOptions options{wanted, transposed, wide};
  const auto d_a = options.output(call, op.a, 0);
  const auto d_b = options.output(call, op.b, 1);
  backward(for_products(call.context(), op.a.dtype), pytorch_gemm(call), op,
           {call.view("grad", grad), wants(conjugated, 0)}, {d_a.view, d_b.view});
  return {d_a.tensor, d_b.tensor};
}

Tensor linear_forward(const Tensor& input, const Tensor& weight, const OptionalTensor& bias,
                      int64_t conjugated) {
  const TorchCall call("linear", input);
  const OptionalTensor shift = bias && wants(conjugated, 2) ? conjugate_of(*bias) : bias;
  const Linear op{{call.view("input", input), wants(conjugated, 0)},
                  {call.view("weight", weight), wants(conjugated, 1)},
                  call.view("bias", shift)};
  return run_forward(call, op);
}

std::tuple<Tensor, Tensor, Tensor> linear_backward(const Tensor& grad, const Tensor& input,
                                                   const Tensor& weight, int64_t wanted,
                                                   int64_t transposed, int64_t conjugated,
                                                   int64_t wide) {
  const TorchCall call("linear", input);
  const Linear op{{call.view("input", input), wants(conjugated, 1)},
                  {call.view("weight", weight), wants(conjugated, 2)}};
  const TensorSpec out = infer(op);
  const bool resolves = wants(conjugated, 0) && wants(wanted, 2);
  const Tensor incoming = resolves ? conjugate_of(grad) : grad;
  const GradientOptions options{wanted, transposed, wide};
  const auto d_input = options.output(call, op.input, 0);
  const auto d_weight = options.output(call, op.weight, 1);
  const auto d_bias = options.output(call, {out.dtype, {out.sizes.back()}}, 2);
  backward(for_products(call.context(), out.dtype), pytorch_gemm(call), op,
           {call.view("grad", incoming), wants(conjugated, 0) && !resolves},
           {d_input.view, d_weight.view, d_bias.view});
  return {d_input.tensor, d_weight.tensor, d_bias.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(matmul_forward)
FUSEGRAD_REGISTER(matmul_backward)
FUSEGRAD_REGISTER(linear_forward)
FUSEGRAD_REGISTER(linear_backward)

}  // namespace fusegrad::bindings
