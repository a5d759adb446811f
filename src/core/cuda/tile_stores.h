// Two ways from a warpgroup's sums to global memory: straight from the registers, or in whole
// lines through shared memory.
#pragma once

#include "core/cuda/run.h"
#include "core/cuda/warpgroup.h"

namespace fusegrad::cuda {

// What remains of a result from a group's first row and column.
struct Window {
  int rows;
  int columns;
  int64_t row_stride;
  int64_t column_stride;
  bool has_aligned_pairs;
};

template <class Out, int kAccess, int kCount>
FUSEGRAD_DEVICE void store_window_by(Out* origin, const Window& window,
                                     const float (&sums)[kCount]) {
  const int columns = window.columns - product_column(0);
  const int64_t step = (kAccess == 2 ? 1 : window.column_stride) * int64_t{sizeof(Out)};
  FUSEGRAD_UNROLL
  for (int half = 0; half < 4; half += 2) {
    const int row = product_row(half);
    if (row >= window.rows) continue;
    auto* first =
        reinterpret_cast<char*>(origin + row * window.row_stride) + product_column(0) * step;
    FUSEGRAD_UNROLL
    for (int column = 0; column < 2 * kCount; column += 8) {
      FUSEGRAD_UNROLL
      for (int i = 0; i < 2; i += kAccess) {
        float values[kAccess];
        for (int j = 0; j < kAccess; ++j) values[j] = sums[column / 2 + half + i + j];
        if (column + i >= columns) continue;
        Run<Out, kAccess>::rounded(values).store(
            reinterpret_cast<Out*>(first + (column + i) * step));
      }
    }
  }
}

template <class Out, int kCount>
FUSEGRAD_DEVICE void store_window(Out* origin, const Window& window, const float (&sums)[kCount]) {
  window.has_aligned_pairs ? store_window_by<Out, 2>(origin, window, sums)
                           : store_window_by<Out, 1>(origin, window, sums);
}

// A warp copies the first `bytes` of up to 16 lines, laid out as a tile's, to aligned rows that are
// `stride` bytes apart. With `kAdds` they are floats, which it adds to those rows.
template <bool kAdds = false>
FUSEGRAD_DEVICE void store_lines(const uint32_t* lines, int count, int bytes, char* to,
                                 int64_t stride, Lane lane) {
  using Piece = Run<float, 4>;
  const int byte = lane.index % 8 * 16;
  Piece pieces[4];
  FUSEGRAD_UNROLL
  for (int i = 0; i < 4; ++i) {
    pieces[i] =
        *reinterpret_cast<const Piece*>(lines + Tile::place_of(4 * i + lane.index / 8, byte / 4));
  }
  const int left = byte < bytes ? count - lane.index / 8 : 0;
  to += lane.index / 8 * stride + byte;
  FUSEGRAD_UNROLL
  for (int i = 0; i < 4; ++i, to += 4 * stride) {
    if (4 * i >= left) continue;
    if constexpr (kAdds) {
      add_four_later(reinterpret_cast<float*>(to), pieces[i].words);
    } else {
      *reinterpret_cast<Piece*>(to) = pieces[i];
    }
  }
}

}  // namespace fusegrad::cuda
