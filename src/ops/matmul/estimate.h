// Whether a product is worth taking from a framework, judged from its shapes alone.
#pragma once

#include "fusegrad/tensor.h"
#include "ops/matmul/machine.h"

namespace fusegrad::matmul {

// A product of contiguous tensors, none of them empty or a vector.
struct Outline {
  DType dtype = DType::kFloat32;
  Dims a;
  Dims b;
  bool b_is_transposed = false;
  bool wants_d_a = false;
  bool wants_d_b = false;
  bool wants_d_bias = false;
};

// Of the planned forward and backward, over plain GEMMs on operands that are expanded to the whole
// batch. The planned time includes the host's for the calls.
double expected_speedup(const Outline& outline, const Machine& machine);

}  // namespace fusegrad::matmul
