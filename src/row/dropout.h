// From a dropout ratio to what the kernels need.
#pragma once

#include <cmath>
#include <cstdint>

#include "row/norm.h"

namespace fusegrad::row {

// `mask` has the shape that dropout_mask_spec gives for these columns.
inline Dropout make_dropout(double ratio, Seed seed, void* mask, int64_t columns, int parts = 1) {
  Dropout dropout;
  if (ratio == 0) {
    dropout.placeholder = static_cast<uint8_t*>(mask);
    return dropout;
  }
  dropout.mask = static_cast<uint8_t*>(mask);
  dropout.row_bytes = ceil_div<int64_t>(columns * parts, 8);
  dropout.last_byte_columns = 0xFFU >> (8 * dropout.row_bytes - columns * parts);
  dropout.parts = parts;
  // A draw has 16 bits, so the ratio is met to within 2^-17.
  dropout.threshold = static_cast<uint32_t>(std::floor(ratio * 65536 + 0.5));
  dropout.scale = ratio == 1 ? 0 : 1 / (1 - ratio);
  dropout.seed = seed;
  return dropout;
}

}  // namespace fusegrad::row
