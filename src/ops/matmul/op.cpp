#include <algorithm>

#include "fusegrad/matmul.h"
#include "ops/matmul/call.h"

namespace fusegrad {
namespace {

constexpr Check kMatmulCheck{"matmul"};
constexpr Check kLinearCheck{"linear"};

void check_factor(const Check& check, const char* name, const TensorSpec& factor, DType dtype) {
  check(is_floating(factor.dtype) || is_complex(factor.dtype), name,
        " must be a floating-point or complex tensor, but is ", factor.dtype);
  check.dtype(name, factor, dtype, dtype);
  check(!factor.sizes.empty(), name, " must have at least one dimension, but has shape []");
}

void check_gradient(const Check& check, const char* name, const OptionalOutput& gradient,
                    const TensorSpec& operand) {
  if (!gradient) return;
  check.shape(name, *gradient, operand.sizes);
  check.dtype(name, *gradient, operand.dtype,
              size_of(operand.dtype) == 2 ? DType::kFloat32 : operand.dtype);
}

matmul::ProductCall call_of(const Context& context, const Gemm& gemm, const Matmul& op) {
  return {kMatmulCheck, context, gemm, {"a", "d_a", op.a}, {"b", "d_b", op.b}, false};
}

matmul::ProductCall call_of(const Context& context, const Gemm& gemm, const Linear& op) {
  return {kLinearCheck,
          context,
          gemm,
          {"input", "d_input", op.input},
          {"weight", "d_weight", op.weight},
          true};
}

}  // namespace

TensorSpec infer(const Matmul& op) {
  check_factor(kMatmulCheck, "a", op.a, op.a.dtype);
  check_factor(kMatmulCheck, "b", op.b, op.a.dtype);
  const Dims& a = op.a.sizes;
  const Dims& b = op.b.sizes;
  bool multipliable = a.back() == (b.size() == 1 ? b.back() : b.end()[-2]);
  TensorSpec out{op.a.dtype};
  for (size_t place = std::max(a.size(), b.size()); place > 2; --place) {
    const int64_t of_a = place <= a.size() ? a[a.size() - place] : 1;
    const int64_t of_b = place <= b.size() ? b[b.size() - place] : 1;
    multipliable &= of_a == of_b || of_a == 1 || of_b == 1;
    out.sizes.push_back(of_a != 1 ? of_a : of_b);
  }
  kMatmulCheck(multipliable, "a and b must be multipliable, but have shapes ", a, " and ", b);
  if (a.size() > 1) out.sizes.push_back(a.end()[-2]);
  if (b.size() > 1) out.sizes.push_back(b.back());
  return out;
}

void forward(const Context& context, const Gemm& gemm, const Matmul& op, const OutputView& out) {
  kMatmulCheck.matches("out", out, infer(op));
  call_of(context, gemm, op).forward(std::nullopt, out);
}

void backward(const Context& context, const Gemm& gemm, const Matmul& op, const Factor& grad,
              const Matmul::Gradients& gradients) {
  const auto& [d_a, d_b] = gradients;
  kMatmulCheck.matches("grad", grad, infer(op));
  check_gradient(kMatmulCheck, "d_a", d_a, op.a);
  check_gradient(kMatmulCheck, "d_b", d_b, op.b);
  call_of(context, gemm, op).backward(grad, d_a, d_b, std::nullopt);
}

TensorSpec infer(const Linear& op) {
  const DType dtype = op.input.dtype;
  check_factor(kLinearCheck, "input", op.input, dtype);
  check_factor(kLinearCheck, "weight", op.weight, dtype);
  kLinearCheck(op.weight.sizes.size() == 2 && op.input.sizes.back() == op.weight.sizes[1],
               "input and weight must be multipliable, but have shapes ", op.input.sizes, " and ",
               op.weight.sizes);
  if (op.bias) kLinearCheck.matches("bias", *op.bias, {dtype, {op.weight.sizes[0]}});
  TensorSpec out{dtype, op.input.sizes};
  out.sizes.back() = op.weight.sizes[0];
  return out;
}

void forward(const Context& context, const Gemm& gemm, const Linear& op, const OutputView& out) {
  kLinearCheck.matches("out", out, infer(op));
  call_of(context, gemm, op).forward(op.bias, out);
}

void backward(const Context& context, const Gemm& gemm, const Linear& op, const Factor& grad,
              const Linear::Gradients& gradients) {
  const auto& [d_input, d_weight, d_bias] = gradients;
  kLinearCheck.matches("grad", grad, infer(op));
  check_gradient(kLinearCheck, "d_input", d_input, op.input);
  check_gradient(kLinearCheck, "d_weight", d_weight, op.weight);
  check_gradient(kLinearCheck, "d_bias", d_bias, {grad.dtype, {op.weight.sizes[0]}});
  kLinearCheck(!d_bias || !grad.conjugated,
               "grad must not be conjugated if d_bias is wanted, but is");
  call_of(context, gemm, op).backward(grad, d_input, d_weight, d_bias);
}

}  // namespace fusegrad
