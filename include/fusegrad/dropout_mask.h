// The bit mask behind every dropout in the library.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// 1-D uint8 with ceil(width / 8) bytes a row, or one placeholder byte when the ratio is 0.
TensorSpec dropout_mask_spec(int64_t rows, int64_t width, double dropout_ratio);

// Sets bit i of a row's byte j when column 8j + i is kept. A bit depends on the seed, its row
// and its column alone: it is the same on every device and in every operator.
void dropout_mask(const Context& context, int64_t rows, int64_t width, double dropout_ratio,
                  Seed seed, const OutputView& mask);

}  // namespace fusegrad
