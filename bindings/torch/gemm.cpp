#include "gemm.h"

#include <utility>
#include <vector>

namespace fusegrad::bindings {
namespace {

void multiply(const TorchCall& call, const GemmCall& gemm) {
  const bool is_batch = gemm.batches > 1;
  std::vector<Tensor> resolved;
  const auto tensor_of = [&](const GemmCall::Matrices& each, int64_t rows, int64_t columns) {
    const DType dtype = &each == &gemm.c ? gemm.c_dtype : gemm.dtype;
    const auto first_matrix = [&] {
      return call.borrow(
          {each.data, {dtype, {rows, columns}}, {each.row_stride, each.column_stride}});
    };
    const auto batch_of = [&](const void* data, const Dims& strides) {
      return call.borrow({data, {dtype, {gemm.batches, rows, columns}}, strides});
    };
    // bmm would conjugate a shared matrix once for each of the batch.
    if (is_batch && each.conjugated && each.batch_stride == 0) {
      const Tensor& one = resolved.emplace_back(conjugate_of(first_matrix()));
      return batch_of(one.const_data_ptr(), {0, one.stride(0), one.stride(1)});
    }
    const Tensor tensor =
        is_batch ? batch_of(each.data, {each.batch_stride, each.row_stride, each.column_stride})
                 : first_matrix();
    return each.conjugated ? dispatch("aten::_conj", "", tensor) : tensor;
  };
  const Tensor a = tensor_of(gemm.a, gemm.m, gemm.k);
  const Tensor c = tensor_of(gemm.c, gemm.m, gemm.n);
  if (gemm.bias == nullptr && !gemm.accumulates) {
    const Tensor b = tensor_of(gemm.b, gemm.k, gemm.n);
    const char* name = is_batch ? "aten::bmm" : "aten::mm";
    if (gemm.c_dtype == gemm.dtype) {
      dispatch(name, "out", a, b, c);
    } else if (gemm.dtype == DType::kFloat16 && MatmulSettings::current().sums_in_float16) {
      // cuBLAS has no float32 results of such sums.
      const Output sums = call.output({gemm.dtype, {c.sizes().begin(), c.sizes().end()}});
      dispatch("aten::copy_", "", c, dispatch(name, "out", a, b, sums.tensor), false);
    } else {
      dispatch(name, "dtype_out", a, b, torch::headeronly::ScalarType::Float, c);
    }
    return;
  }
  // This calls addmm, whose own scalar arguments the stable dispatcher cannot pass.
  GemmCall::Matrices weight = gemm.b;
  std::swap(weight.row_stride, weight.column_stride);
  const OptionalTensor addend =
      gemm.accumulates ? c : call.borrow({gemm.bias, {gemm.dtype, {gemm.n}}});
  // It takes one dtype throughout.
  const auto like_c = [&](const Tensor& factor) {
    if (gemm.c_dtype == gemm.dtype) return factor;
    const Output wide = call.output({gemm.c_dtype, {factor.size(0), factor.size(1)}});
    return dispatch("aten::copy_", "", wide.tensor, factor, false);
  };
  dispatch("aten::linear", "out", like_c(a), like_c(tensor_of(weight, gemm.n, gemm.k)), addend, c);
}

}  // namespace

bool uses_tf32(const Context& context, DType dtype) {
  return context.device == Device::kCuda && dtype == DType::kFloat32 &&
         MatmulSettings::current().uses_tf32;
}

Context for_products(Context context, DType dtype) {
  context.gemm_uses_tf32 = uses_tf32(context, dtype);
  return context;
}

Gemm pytorch_gemm(const TorchCall& call) {
  return [&call](const GemmCall& gemm) { multiply(call, gemm); };
}

Tensor conjugate_of(const Tensor& tensor) {
  return dispatch("aten::resolve_conj", "", dispatch("aten::_conj", "", tensor));
}

}  // namespace fusegrad::bindings
