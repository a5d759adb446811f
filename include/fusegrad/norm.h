// What the norms have in common.
#pragma once

#include "fusegrad/tensor.h"

namespace fusegrad {

// The dtype of sums and statistics: float64 for float64, otherwise float32.
constexpr DType accumulation_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Each has its parameter's shape, and either its parameter's dtype or the accumulation dtype.
// One that is left out is not computed.
struct ParameterGradients {
  OptionalOutput d_weight{};
  OptionalOutput d_bias{};
};

}  // namespace fusegrad
