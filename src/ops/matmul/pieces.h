// A GEMM with a long sum and few results, as GEMMs of pieces of the sum.
//
// A BLAS gives each result one running sum, whose error grows with its length, and shares only the
// results among its threads. The pieces' results are added as a tree.
#pragma once

#include "fusegrad/matmul.h"

namespace fusegrad::matmul {

// Any other call goes to `gemm` as it is.
void multiply_in_pieces(const Context& context, const Gemm& gemm, const GemmCall& call);

}  // namespace fusegrad::matmul
