// Finds the bucket of a gap between two times: the number of edges that are no greater.
//
// The gap's three leading bits name a cell, whose ends are at most 25% apart. Few cells hold more
// than one edge, so one comparison usually decides.
#pragma once

#include <cstdint>

#include "core/compiler.h"

namespace fusegrad::attention {

struct alignas(16) Cell {
  // The first edge above the cell's least gap, if that lies inside it.
  uint64_t edge;
  // The buckets of its least and its greatest gap.
  int32_t lowest;
  int32_t highest;
};

struct Buckets {
  static constexpr int kCells = 252;

  const int64_t* edges = nullptr;
  const Cell* cells = nullptr;
  int edge_count = 0;

  [[nodiscard]] FUSEGRAD_INLINE int between(int64_t first_time, int64_t second_time) const {
    const uint64_t gap = static_cast<uint64_t>(greater(first_time, second_time)) -
                         static_cast<uint64_t>(lesser(first_time, second_time));
    const int dropped = 61 - leading_zeros(gap | 4);
    const Cell cell = cells[4 * dropped + static_cast<int>(gap >> dropped)];
    if (gap < cell.edge) return cell.lowest;
    return search(gap, lesser(cell.lowest + 1, cell.highest), cell.highest);
  }

  // Needs only the edges.
  [[nodiscard]] FUSEGRAD_INLINE Cell make_cell(int index) const {
    const int dropped = greater(index / 4 - 1, 0);
    const uint64_t least = static_cast<uint64_t>(index - 4 * dropped) << dropped;
    const int lowest = search(least, 0, edge_count);
    const int highest = search(least + ((uint64_t{1} << dropped) - 1), lowest, edge_count);
    return {lowest < highest ? static_cast<uint64_t>(edges[lowest]) : UINT64_MAX, lowest, highest};
  }

 private:
  static FUSEGRAD_INLINE int leading_zeros(uint64_t bits) {
#ifdef __CUDA_ARCH__
    return __clzll(static_cast<int64_t>(bits));
#else
    return __builtin_clzll(bits);
#endif
  }

  // For a bucket that is known to be in [low, high].
  [[nodiscard]] FUSEGRAD_INLINE int search(uint64_t gap, int low, int high) const {
    while (low < high) {
      const int middle = low + (high - low) / 2;
      if (edges[middle] < 0 || static_cast<uint64_t>(edges[middle]) <= gap) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace fusegrad::attention
