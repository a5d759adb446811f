// Stands in for TMA, which reads only vectors that start on a multiple of 16 bytes. Heads of 25 or
// 50 do not. Two warps start the copies, a word for each lane, and a third finishes them.
#pragma once

#include "core/cuda/run.h"
#include "ops/attention/hopper/pipeline.h"

namespace fusegrad::attention::hopper {

// Each of the loader's three fellow warps runs one.
template <class T, int kTiles>
class Copier {
 public:
  FUSEGRAD_DEVICE explicit Copier(Control& control) : copies_(control.copies) {}

  FUSEGRAD_DEVICE void run(int warp) const {
    for (Turn turn;; turn.advance(CopyQueue::kStages)) {
      copies_.ring.await(turn);
      const Copy copy = copies_.posted[turn.stage];
      if (uniform(copy.rows) == 0) return;
      cuda::MBarrier& landed = copies_.landed[turn.stage];
      if (warp < CopyQueue::kStarters) {
        start(copy, warp);
        landed.arrive_after_copies();
        landed.arrive();
      } else {
        landed.wait(turn.round);
        finish(copy);
        cuda::publish_shared_memory();
        if (uniform(copy.filled != nullptr ? 1 : 0) != 0) copy.filled->arrive();
      }
      copies_.ring.release(turn);
    }
  }

 private:
  using Piece = cuda::Run<uint32_t, 4>;

  // The bytes between a word's start and the row's. Every second row has the same.
  static FUSEGRAD_DEVICE int slip_of(const Copy& copy, int row) {
    return static_cast<int>((reinterpret_cast<int64_t>(copy.from) + row * copy.stride) & 2);
  }

  static FUSEGRAD_DEVICE cuda::Tile* tiles_of(const Copy& copy) {
    return reinterpret_cast<cuda::Tile*>(cuda::shared_memory() + copy.to);
  }

  static FUSEGRAD_DEVICE Piece& piece_of(const Copy& copy, int row, int index) {
    return *reinterpret_cast<Piece*>(tiles_of(copy)[index / 8].words +
                                     cuda::Tile::place_of(row, index % 8 * 4));
  }

  // Every second row, from `first` on. The rest of each line becomes zeros.
  static FUSEGRAD_DEVICE void start(const Copy& copy, int first) {
    const int lane = Lane().index;
    const int rows = uniform(copy.rows);
    const int slip = slip_of(copy, first);
    const char* start = copy.from + first * copy.stride - slip;
    const int end = copy.bytes + slip;
    const int copied = (rows + 7) & -8;
    FUSEGRAD_NO_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const int byte = 128 * tile + 4 * lane;
      if (byte + 2 != end) {
        start_words(tiles_of(copy) + tile, start + byte, 2 * copy.stride, first, copied,
                    byte < end ? rows : 0);
      }
      FUSEGRAD_NO_UNROLL
      for (int eight = copied; eight < kTile; eight += 8) {
        piece_of(copy, eight + 4 * first + lane / 8, 8 * tile + lane % 8) = {};
      }
    }
    // The words in which the rows end, a row for each lane.
    const int row = first + 2 * lane;
    if (end % 4 != 0 && row < copied) {
      cuda::cp_async_half(tiles_of(copy)[end / 128].words + cuda::Tile::place_of(row, end / 4 % 32),
                          start + 2 * lane * copy.stride + end - 2, row < rows);
    }
  }

  // The lane's word of every second line before `lines`. Those from `read` on become zeros.
  static FUSEGRAD_DEVICE void start_words(cuda::Tile* tile, const char* from, int64_t stride,
                                          int first, int lines, int read) {
    const int lane = Lane().index;
    uint32_t* to[4];
    FUSEGRAD_UNROLL
    for (int i = 0; i < 4; ++i) to[i] = tile->words + cuda::Tile::place_of(first + 2 * i, lane);
    const int left = cuda::unhoisted(read - first);
    FUSEGRAD_UNROLL
    for (int i = 0; i < kTile / 2; ++i, from = cuda::advance(from, stride)) {
      if (i % 4 == 0 && 2 * i >= lines) return;
      cuda::cp_async<4>(to[i % 4] + i / 4 * 8 * 32, from, 2 * i < left);
    }
  }

  // Rounds floats to TF32 as TMA would, and moves the rows that began in the middle of a word.
  static FUSEGRAD_DEVICE void finish(const Copy& copy) {
    if (sizeof(T) == 2 && uniform(slip_of(copy, 0) | slip_of(copy, 1)) == 0) return;
    const int lane = Lane().index;
    const int shift = 8 * slip_of(copy, lane);
    uint32_t following[2]{};
    FUSEGRAD_NO_UNROLL
    for (int index = uniform(lesser(copy.bytes / 16, 8 * kTiles - 1)); index >= 0; --index) {
      FUSEGRAD_UNROLL
      for (int half = 0; half < 2; ++half) {
        Piece piece = piece_of(copy, lane + half * kWarpSize, index);
        FUSEGRAD_UNROLL
        for (int i = 3; i >= 0; --i) {
          const uint32_t word = piece.words[i];
          piece.words[i] =
              sizeof(T) == 4
                  ? cuda::to_tf32(bit_cast<float>(word))
                  : static_cast<uint32_t>((uint64_t{following[half]} << 32 | word) >> shift);
          following[half] = word;
        }
        piece_of(copy, lane + half * kWarpSize, index) = piece;
      }
    }
  }

  CopyQueue& copies_;
};

}  // namespace fusegrad::attention::hopper
