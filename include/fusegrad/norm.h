// What the norms have in common.
#pragma once

#include <cstdint>

#include "fusegrad/tensor.h"

namespace fusegrad {

// The dtype of sums and statistics: float64 for float64, otherwise float32.
constexpr DType accumulation_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

enum class NormKind : uint8_t {
  kLayer,
  // The mean is taken to be zero, so the variance is the mean square.
  kRms,
};

// What forward saves for backward: a value per row, of the accumulation dtype.
template <class Tensor>
struct Statistics {
  // Of shape [0] for an RMS norm.
  Tensor mean;
  // Biased.
  Tensor var;
};

// Each has its parameter's shape, and either its parameter's dtype or the accumulation dtype.
// One that is left out is not computed.
struct ParameterGradients {
  OptionalOutput d_weight{};
  OptionalOutput d_bias{};
};

}  // namespace fusegrad
