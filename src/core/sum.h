// Finishes sums whose parts were taken side by side.
#pragma once

#include <cstdint>
#include <span>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// out[i] = the sum over j of in[i * output_stride + j * term_stride], in double and in a fixed
// order. `in` has the accumulation type of `dtype`.
struct StridedSum {
  const void* in = nullptr;
  void* out = nullptr;
  DType dtype = DType::kFloat32;
  int64_t outputs = 0;
  int64_t output_stride = 1;
  int64_t terms = 0;
  int64_t term_stride = 0;
};

// On the context's device: one sum, or two of the same shape. With `of_doubles`, `in` has doubles.
void add_up(const Context& context, std::span<const StridedSum> sums, bool of_doubles = false);

namespace cuda {
// In one launch.
void add_up(const Context& context, std::span<const StridedSum> sums, bool of_doubles);
}  // namespace cuda

}  // namespace fusegrad
