// PyTorch's GEMM, which obeys its settings for TF32 and for reductions.
#pragma once

#include "call.h"
#include "fusegrad/matmul.h"

namespace fusegrad::bindings {

// `call` must outlive it.
Gemm pytorch_gemm(const Call& call);

// With the tensor's conjugate bit.
Factor factor_of(const Call& call, const char* name, const Tensor& tensor);

// The tensor or, if that bit is set, a copy without it.
Tensor resolved(const Call& call, const char* name, const Tensor& tensor);

}  // namespace fusegrad::bindings
