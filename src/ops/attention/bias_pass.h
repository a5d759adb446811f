// The pass that sums the scores' gradients into those of the biases.
//
// Many scores share an element of a bias. So tasks have a fixed share of the queries each, and add
// into copies of the gradient that no other task touches. The copies are then summed in order.
#pragma once

#include <cstdint>

#include "ops/attention/sweep.h"

namespace fusegrad::attention {

// A task's queries. Those along a dimension that the gradient has are told apart by `sequence`,
// `tile` and `head`, and the others by `slot`.
struct Share {
  static constexpr int kAll = -1;

  int64_t slot;
  int64_t sequence;
  int tile;
  int head;
};

struct Division {
  int tile_rows = 0;
  // The rows are cut into chunks, which go to the slots in turn. A tile goes with its first row.
  // So empty sequences move nothing, and leave every sum's order as it is.
  int64_t slots = 1;
  int64_t chunk_rows = 1;
  // Each is 0 where a task takes them all.
  int64_t sequences = 0;
  int tiles = 0;
  int heads = 0;

  [[nodiscard]] FUSEGRAD_INLINE int64_t tasks() const {
    return slots * greater<int64_t>(sequences, 1) * greater(tiles, 1) * greater(heads, 1);
  }

  [[nodiscard]] FUSEGRAD_INLINE Share share(int64_t task) const {
    const auto head = static_cast<int>(take(task, heads));
    const auto tile = static_cast<int>(take(task, tiles));
    const int64_t sequence = take(task, sequences);
    return {task, sequence, tile, head};
  }

 private:
  static FUSEGRAD_INLINE int64_t take(int64_t& task, int64_t count) {
    if (count == 0) return Share::kAll;
    const int64_t digit = task % count;
    task /= count;
    return digit;
  }
};

// Calls `visit(sequence, first query)` for each tile of the share.
template <class Visit>
FUSEGRAD_INLINE void for_each_tile(const Sequences& all, const Division& division,
                                   const Share& share, Visit&& visit) {
  const bool takes_all = share.sequence == Share::kAll;
  const Sequence own = takes_all ? Sequence{} : all.at(share.sequence);
  const int64_t origin = takes_all ? 0 : own.start;
  const int64_t end = takes_all ? all.end_row() : own.start + own.length;
  const int64_t step = division.slots * division.chunk_rows;
  for (int64_t low = origin + share.slot * division.chunk_rows; low < end; low += step) {
    const int64_t high = lesser(low + division.chunk_rows, end);
    int64_t index = takes_all ? all.first_reaching(low) : share.sequence;
    for (; index < all.count && all.offset(index) < high; ++index) {
      const Sequence sequence = all.at(index);
      const auto stop = static_cast<int>(lesser<int64_t>(high - sequence.start, sequence.length));
      const auto skipped = greater<int64_t>(low - sequence.start, 0);
      for (auto first = round_up<int64_t>(skipped, division.tile_rows); first < stop;
           first += division.tile_rows) {
        if (share.tile == Share::kAll || share.tile == first / division.tile_rows) {
          visit(sequence, static_cast<int>(first));
        }
      }
      if (!takes_all) break;
    }
  }
}

// Zeroed copies of one gradient.
struct Copies {
  double* data = nullptr;
  int64_t size = 0;
  // The last dimension of a table.
  int heads = 1;
  // A task has this many, side by side.
  int each = 1;

  [[nodiscard]] FUSEGRAD_INLINE int64_t count(const Division& division) const {
    return division.slots * sharing_heads(division) * each;
  }

  [[nodiscard]] FUSEGRAD_INLINE double* of(const Division& division, const Share& share) const {
    const int head = sharing_heads(division) > 1 ? share.head : 0;
    return data + (share.slot * sharing_heads(division) + head) * each * size;
  }

  [[nodiscard]] FUSEGRAD_INLINE int64_t entry(int index, int head) const {
    return int64_t{index} * heads + (heads > 1 ? head : 0);
  }

 private:
  [[nodiscard]] FUSEGRAD_INLINE int sharing_heads(const Division& division) const {
    return heads > 1 ? 1 : greater(division.heads, 1);
  }
};

// It makes the gradient of the dense bias, or those of the tables.
struct BiasPass {
  Division division;
  Copies position;
  Copies time;
  Copies dense;
  // The gradient itself, zeroed, in place of `dense` if no element has terms from two tiles.
  void* dense_result = nullptr;
  PairStrides dense_strides;

  [[nodiscard]] FUSEGRAD_INLINE bool is_dense() const {
    return dense.data != nullptr || dense_result != nullptr;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool is_per_head() const {
    return position.heads > 1 || time.heads > 1 || dense.heads > 1;
  }
};

}  // namespace fusegrad::attention
