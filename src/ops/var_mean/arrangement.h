// Orders a tensor's dimensions so that a reduction reads it where it lies.
#pragma once

#include <cstddef>
#include <vector>

#include "fusegrad/tensor.h"
#include "ops/var_mean/columns.h"

namespace fusegrad::var_mean {

struct Arrangement {
  // The input's dimensions, outermost first.
  std::vector<size_t> order;
  std::vector<bool> reduced;
  Shape shape;
  // How many of `order` come before the inner run of reduced dimensions.
  size_t row_dims = 0;

  // A tensor of the input's shape, in this order.
  [[nodiscard]] TensorView of_input(const TensorView& view) const;
  // A tensor of the results' shape, with or without the reduced dimensions, in this order.
  [[nodiscard]] TensorView of_results(const TensorView& view) const;
};

// Follows the strides if kept and reduced dimensions alternate no more than a Shape can say.
// Otherwise it puts the kept ones first, and the input has to be copied.
Arrangement arrange(const TensorView& input, const std::vector<bool>& reduced);

}  // namespace fusegrad::var_mean
