// Makes a GEMM on the CPU give the same bits at any thread count.
#pragma once

#include "fusegrad/context.h"
#include "fusegrad/matmul.h"

namespace fusegrad::matmul {

// A BLAS divides its sums by the number of its threads, but uses one inside a parallel region. So
// the result calls `gemm` from the context's threads, on tiles that depend on the sizes alone.
// Both arguments must outlive it.
Gemm steady(const Context& context, const Gemm& gemm);

}  // namespace fusegrad::matmul
