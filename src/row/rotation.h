// How a GPU keeps 16-byte accesses on 16-bit rows that do not start on 16 bytes.
//
// A norm does not depend on the order of its columns. So a team starts at the row's first aligned
// column, its head, and takes the columns before that one last. Only the last pack or two, which
// cross the row's end, then need an access for each element. The parameters are copied beforehand,
// once for each head, in that same order.
#pragma once

#include <cstdint>

#include "core/compiler.h"

namespace fusegrad::row {

// A GPU thread works on eight columns at a time: a pack.
inline constexpr int kPackSize = 8;

// Where a matrix's rows start, in elements modulo a pack.
struct Skew {
  uint32_t first = 0;
  uint32_t stride = 0;

  bool operator==(const Skew&) const = default;

  [[nodiscard]] FUSEGRAD_INLINE int head_of(int64_t row) const {
    return static_cast<int>((0U - first - static_cast<uint32_t>(row) * stride) % kPackSize);
  }

  // Rows this far apart have the same head.
  [[nodiscard]] FUSEGRAD_INLINE int period() const {
    return stride % 2 != 0 ? 8 : stride % 4 != 0 ? 4 : stride != 0 ? 2 : 1;
  }
};

// The elements in each of a parameter's rotated copies, which end in zeros.
FUSEGRAD_INLINE int64_t rotated_length(int64_t width) {
  return static_cast<int64_t>(round_up<uint64_t>(width, kPackSize));
}

}  // namespace fusegrad::row
