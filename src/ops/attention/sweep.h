// The one pass that gives the result and each of its three gradients.
//
// A task owns some queries or some keys, and walks the other side in tiles. With p = silu(score)
// and s the gradient of a score, it sums
//
//   owning queries:  out = p * v      d_q = s * k
//   owning keys:     d_v = p * d_out  d_k = s * q
//
// None of these sums crosses tasks, so the bits are the same in every run.
#pragma once

#include <cstdint>

#include "core/sequences.h"
#include "ops/attention/bias.h"
#include "ops/attention/mask.h"

namespace fusegrad::attention {

// What every pass of a call shares.
struct Problem {
  DType dtype = DType::kFloat32;
  bool allows_tf32 = false;
  Sequences sequences;
  int heads = 0;
  double alpha = 1;
  double scale = 1;
  MaskRule rule{};
  Integers targets;
  const uint8_t* dense_mask = nullptr;
  PairStrides mask_strides;
  Bias bias;

  [[nodiscard]] FUSEGRAD_INLINE int64_t targets_of(int64_t index) const {
    return targets.data != nullptr ? targets[index] : 0;
  }

  [[nodiscard]] FUSEGRAD_INLINE Mask mask_of(const Sequence& sequence) const {
    const auto count = lesser<int64_t>(targets_of(sequence.index), sequence.length);
    return {rule, sequence.length, static_cast<int>(greater<int64_t>(count, 0))};
  }

  [[nodiscard]] FUSEGRAD_INLINE bool dense_mask_hides(const Sequence& sequence, int i,
                                                      int j) const {
    return dense_mask != nullptr && dense_mask[mask_strides.at(sequence.index, 0, i, j)] == 0;
  }

  // Whether a kernel must look at each pair of a tile.
  [[nodiscard]] FUSEGRAD_INLINE bool has_pair_inputs() const {
    return bias.exists() || dense_mask != nullptr;
  }
};

// A contiguous vector for each item and head. Strides count elements.
struct Rows {
  void* data = nullptr;
  // Only a padded batch has the first, and only a jagged one the second.
  int64_t sequence_stride = 0;
  int64_t start_stride = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;
  int width = 0;
  // The most, up to 16, that divides the address and the length of every vector.
  int access_bytes = 0;

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE T* at(const Sequence& sequence, int row, int head) const {
    return static_cast<T*>(data) +
           (sequence.index * sequence_stride + sequence.start * start_stride + row * row_stride +
            head * head_stride);
  }
};

// q and d_out, or k and v. Scores are products of `scoring`, and their gradients of `values`.
struct Side {
  Rows scoring;
  Rows values;
};

struct Sweep {
  bool owns_keys = false;
  // Its `values` are read only for the scores' gradients.
  Side own;
  Side walked;
  // `scoring` is d_q or d_k, and `values` is out or d_v. One that is null is not computed.
  Side sums;

  [[nodiscard]] FUSEGRAD_INLINE bool sums_scoring() const { return sums.scoring.data != nullptr; }
  [[nodiscard]] FUSEGRAD_INLINE bool sums_values() const { return sums.values.data != nullptr; }

  // Of a sequence's tiles, the one that comes at `turn` if the longest walks go first.
  [[nodiscard]] FUSEGRAD_INLINE int tile_at(int turn, int tiles) const {
    return owns_keys ? turn : tiles - 1 - turn;
  }
};

// Contiguous, and not empty.
struct TableGradients {
  OptionalOutput position;
  OptionalOutput time;

  [[nodiscard]] bool is_wanted() const { return position || time; }
};

}  // namespace fusegrad::attention
