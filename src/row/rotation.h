// How a GPU keeps 16-byte accesses on 16-bit rows that do not start on 16 bytes.
//
// A norm does not depend on the order of its columns. So a team takes a row's aligned packs first,
// then the tail that follows them, and last the head that lies before them. Tail and head are the
// row's edge: each has under eight columns, of which a lane takes one. The parameters are copied
// beforehand, once for each length of head, in that same order.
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

// Side 0 of an edge is the tail, and side 1 the head.
inline constexpr int kEdgeSides = 2;

// A tile of a rotated row. Columns count from the tile's start, in the rotated order.
struct RotatedTile {
  int width = 0;
  // Where the tail and the head begin, which may be in another tile.
  int tail = 0;
  int head = 0;

  static FUSEGRAD_INLINE RotatedTile of(int64_t row_width, int head_length, int64_t first_column,
                                        int width) {
    const int head = static_cast<int>(row_width) - head_length - static_cast<int>(first_column);
    return {width, head & -kPackSize, head};
  }

  // The columns of its whole packs; not positive if it has none.
  [[nodiscard]] FUSEGRAD_INLINE int aligned() const { return lesser(width, tail); }

  [[nodiscard]] FUSEGRAD_INLINE int column(int side, int index) const {
    return (side == 0 ? tail : head) + index;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool has(int side, int index) const {
    return static_cast<uint32_t>(column(side, index)) < static_cast<uint32_t>(width) &&
           (side == 1 || tail + index < head);
  }
};

// The elements in each of a parameter's rotated copies, which end in zeros.
FUSEGRAD_INLINE int64_t rotated_length(int64_t width) {
  return static_cast<int64_t>(round_up<uint64_t>(width, kPackSize));
}

}  // namespace fusegrad::row
