// The sum of a matrix's rows: a bias's gradient, or the end of a sum that was split.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad::matmul {

// out[j] = the sum over i of in[i * row_stride + j], in a fixed order and rounded once.
struct SumRows {
  const void* in = nullptr;
  // A real floating-point one.
  DType dtype = DType::kFloat32;
  // Both positive.
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  // On the CPU, it may be the first row.
  void* out = nullptr;
  // `dtype`; or a 16-bit one if that is float32, or the other way round.
  DType out_dtype = DType::kFloat32;
};

// Complex numbers add as pairs of real ones.
SumRows in_real_parts(SumRows sum);

// On either device.
void run(const Context& context, const SumRows& pass);

}  // namespace fusegrad::matmul
