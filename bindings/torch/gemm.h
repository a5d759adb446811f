// PyTorch's GEMM, which obeys its settings for TF32 and for reductions.
#pragma once

#include "call.h"
#include "fusegrad/matmul.h"

namespace fusegrad::bindings {

// Whether PyTorch's setting lets products of that dtype round their factors to TF32.
bool uses_tf32(const Context& context, DType dtype);

// With what the planners must know of that GEMM.
Context for_products(Context context, DType dtype);

// `call` must outlive it.
Gemm pytorch_gemm(const TorchCall& call);

// A copy.
Tensor conjugate_of(const Tensor& tensor);

}  // namespace fusegrad::bindings
