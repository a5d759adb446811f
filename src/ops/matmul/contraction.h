// The one primitive under every product and every gradient of one.
#pragma once

#include <cstdint>
#include <vector>

#include "fusegrad/tensor.h"

namespace fusegrad::matmul {

// Strides count elements. An operand that lacks the axis has stride 0.
struct Axis {
  int64_t size = 1;
  int64_t a = 0;
  int64_t b = 0;
  int64_t c = 0;
};

// c[batch..., m, n] = the sum over `reduced...` and k of a * b, plus bias[n].
//
// No size is 0. Axes that can be walked as one have been merged, and the lists hold none of size 1.
// c is dense: its elements fill a block of memory in some order, and overlap nothing else. If m or
// n has stride 1 in c and more than one element, it is n, unless there is a bias.
struct Contraction {
  DType dtype = DType::kFloat32;
  // Whether c is float32 although `dtype` has 16 bits. There is then no bias.
  bool has_wide_result = false;
  const void* a = nullptr;
  const void* b = nullptr;
  void* c = nullptr;
  // Contiguous, or null.
  const void* bias = nullptr;
  bool conjugates_a = false;
  bool conjugates_b = false;

  Axis m;
  Axis n;
  Axis k;
  // Further axes of c, which a or b may lack, and further summed axes. Outermost first.
  std::vector<Axis> batch;
  std::vector<Axis> reduced;

  [[nodiscard]] int64_t batches() const { return size_of(batch); }
  [[nodiscard]] int64_t results() const { return batches() * m.size * n.size; }
  [[nodiscard]] int64_t terms() const { return size_of(reduced) * k.size; }

  [[nodiscard]] DType c_dtype() const { return has_wide_result ? DType::kFloat32 : dtype; }

  // The distinct elements of one tensor, such as `&Axis::a`.
  [[nodiscard]] int64_t elements_of(int64_t Axis::*tensor) const {
    int64_t count = 1;
    const auto count_in = [&](const Axis& axis) { count *= axis.*tensor != 0 ? axis.size : 1; };
    for (const Axis& axis : {m, n, k}) count_in(axis);
    for (const Axis& axis : batch) count_in(axis);
    for (const Axis& axis : reduced) count_in(axis);
    return count;
  }

  static int64_t size_of(const std::vector<Axis>& axes) {
    int64_t size = 1;
    for (const Axis& axis : axes) size *= axis.size;
    return size;
  }
};

}  // namespace fusegrad::matmul
