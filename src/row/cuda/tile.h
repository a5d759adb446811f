// Which part of the problem a block owns.
#pragma once

#include <cstdint>

#include "core/cuda/simt.h"
#include "row/norm.h"

namespace fusegrad::row::gpu {

struct Tile {
  uint32_t row_block;
  uint32_t group = 0;
  int index = 0;
  // Counted from the start of the whole row.
  int64_t first_column = 0;
  int width;

  // Tiles vary fastest, then groups: a cluster is one row, and neighbours read adjacent memory.
  FUSEGRAD_DEVICE Tile(const Norm& norm, const Grid& grid, uint32_t block = cuda::block_index())
      : row_block(block), width(static_cast<int>(grid.tile_width)) {
    if (grid.tiles > 1) {
      index = static_cast<int>(row_block % grid.tiles);
      row_block /= grid.tiles;
      first_column = index * grid.tile_width;
      const int64_t left = norm.width - first_column;
      width = static_cast<int>(left < 0 ? 0 : lesser(left, grid.tile_width));
    }
    if (norm.groups > 1) {
      group = row_block % static_cast<uint32_t>(norm.groups);
      row_block /= static_cast<uint32_t>(norm.groups);
      first_column += group * norm.width;
    }
  }

  // That of the block's first team.
  [[nodiscard]] FUSEGRAD_DEVICE int64_t first_row() const {
    return static_cast<int64_t>(uint64_t{row_block} * static_cast<uint32_t>(cuda::threads_y()));
  }
};

}  // namespace fusegrad::row::gpu
