#include "gemm.h"

#include <array>
#include <utility>

#include "ops/matmul/product.h"

namespace fusegrad::bindings {
namespace {

template <class Result, class... Arguments>
Result dispatch(const char* name, const char* overload, const Arguments&... arguments) {
  std::array stack{torch::stable::detail::from(arguments)...};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher(name, overload, stack.data(), TORCH_ABI_VERSION));
  return torch::stable::detail::to<Result>(stack[0]);
}

void multiply(const Call& call, const GemmCall& gemm) {
  const bool is_batch = gemm.batches > 1;
  const auto tensor_of = [&](const GemmCall::Matrices& each, int64_t rows, int64_t columns) {
    const Tensor tensor =
        is_batch ? call.borrow({each.data,
                                {gemm.dtype, {gemm.batches, rows, columns}},
                                {each.batch_stride, each.row_stride, each.column_stride}})
                 : call.borrow({each.data,
                                {gemm.dtype, {rows, columns}},
                                {each.row_stride, each.column_stride}});
    return each.conjugated ? dispatch<Tensor>("aten::_conj", "", tensor) : tensor;
  };
  const Tensor a = tensor_of(gemm.a, gemm.m, gemm.k);
  const Tensor c = tensor_of(gemm.c, gemm.m, gemm.n);
  if (gemm.bias == nullptr) {
    dispatch<Tensor>(is_batch ? "aten::bmm" : "aten::mm", "out", a,
                     tensor_of(gemm.b, gemm.k, gemm.n), c);
    return;
  }
  // This calls addmm, whose own scalar arguments the stable dispatcher cannot pass.
  GemmCall::Matrices weight = gemm.b;
  std::swap(weight.row_stride, weight.column_stride);
  const OptionalTensor bias = call.borrow({gemm.bias, {gemm.dtype, {gemm.n}}});
  dispatch<Tensor>("aten::linear", "out", a, tensor_of(weight, gemm.n, gemm.k), bias, c);
}

}  // namespace

Gemm pytorch_gemm(const Call& call) {
  return [&call](const GemmCall& gemm) { multiply(call, gemm); };
}

Factor factor_of(const Call& call, const char* name, const Tensor& tensor) {
  Factor factor(call.view(name, tensor));
  factor.conjugated =
      matmul::is_complex(factor.dtype) && dispatch<bool>("aten::is_conj", "", tensor);
  return factor;
}

Tensor resolved(const Call& call, const char* name, const Tensor& tensor) {
  const bool conjugated = factor_of(call, name, tensor).conjugated;
  return conjugated ? dispatch<Tensor>("aten::resolve_conj", "", tensor) : tensor;
}

}  // namespace fusegrad::bindings
