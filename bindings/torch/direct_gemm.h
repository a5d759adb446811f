// A GEMM for operators that the host's time limits. PyTorch's takes several times as long to
// launch, mostly to choose a kernel, which this one remembers.
#pragma once

#include "call.h"
#include "fusegrad/matmul.h"

namespace fusegrad::bindings {

// It sums in float32, and uses TF32 as `context` says. What cuBLASLt does not take goes to
// `pytorch_gemm`. Both arguments must outlive it.
Gemm direct_gemm(const TorchCall& call, const Context& context);

}  // namespace fusegrad::bindings
