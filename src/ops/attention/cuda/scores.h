// A thread's share of a tile of scores, in the kernels whose warps work apart.
#pragma once

#include "core/cuda/mma.h"
#include "core/cuda/run.h"
#include "ops/attention/cuda/activation.h"
#include "ops/attention/plan.h"

namespace fusegrad::attention::gpu {

// The warp's first own row, counted from the block's.
FUSEGRAD_DEVICE int warp_row() { return cuda::thread_x() / kWarpSize * kWarpRows; }

// The own row of the thread's value i.
FUSEGRAD_DEVICE int own_row(int i) {
  return warp_row() + cuda::thread_x() % kWarpSize / 4 + i / 2 % 2 * 8;
}

template <class T, int kStep, bool kIsExact>
class Scores {
 public:
  using Real = Wide<T>;
  static constexpr int kCount = kStep / 2;
  using Values = Real[kCount];
  using Activation = Silu<T, kIsExact>;

  // `first` is the block's first own row. `biases` has room for a number for each of its pairs.
  FUSEGRAD_DEVICE Scores(const Problem& problem, bool owns_keys, const Sequence& sequence,
                         int first, void* biases)
      : problem_(problem),
        owns_keys_(owns_keys),
        sequence_(sequence),
        mask_(problem.mask_of(sequence)),
        first_(first),
        alpha_(static_cast<Real>(problem.alpha) * Activation::kFactor),
        biases_(static_cast<Real*>(biases) + cuda::thread_x()) {}

  [[nodiscard]] FUSEGRAD_DEVICE Reach reach_of(int row, int count) const {
    return mask_.of_any(owns_keys_, first_ + row, count);
  }

  // Finds which pairs of a tile are seen. Rows past the sequence's end see none if `is_strict`.
  FUSEGRAD_DEVICE void move_to(int walked, bool is_strict = false) {
    walked_ = walked;
    is_masked_ =
        is_strict || problem_.dense_mask != nullptr ||
        !mask_.of_all(owns_keys_, first_ + warp_row(), kWarpRows).has_run_over(walked, kStep);
    if (is_masked_) seen_.find(mask_, owns_keys_, first_ + cuda::unhoisted(own_row(0)), walked);
  }

  // Reads the tile's bias and dense mask. The loop is rolled, and so keeps its results in memory.
  FUSEGRAD_DEVICE void read_pairs(int head) {
    if (!problem_.has_pair_inputs()) return;
    for_each_pair([&](int value, int i, int j) {
      const Bias& bias = problem_.bias;
      slot(value) =
          Activation::kFactor * bias.at<Real>(sequence_, head, i, j, bias.bucket(sequence_, i, j));
      if (problem_.dense_mask_hides(sequence_, i, j)) seen_.hide(value);
    });
  }

  // Calls `visit(value, query, key)` for each value. An item past the end stands as the last one.
  template <class Visit>
  FUSEGRAD_DEVICE void for_each_pair(Visit visit) const {
    const int last = sequence_.length - 1;
    const int first = first_ + cuda::unhoisted(own_row(0));
    FUSEGRAD_NO_UNROLL
    for (int group = 0; group < kCount; group += 4) {
      FUSEGRAD_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int own = lesser(first + n / 2 * 8, last);
        const int walked = lesser(walked_ + 2 * group + cuda::product_column(n), last);
        visit(group + n, owns_keys_ ? walked : own, owns_keys_ ? own : walked);
      }
    }
  }

  // The thread's own place in shared memory for that value.
  [[nodiscard]] FUSEGRAD_DEVICE Real& slot(int value) const {
    return biases_[value * cuda::threads_x()];
  }

  // Only in a tile that is masked.
  [[nodiscard]] FUSEGRAD_DEVICE bool is_seen(int value) const { return seen_.has(value); }

  // Turns the dot products into SiLU of the scores, and `gradients` from those of that into those
  // of the scores.
  template <bool kDifferentiates>
  FUSEGRAD_DEVICE void activate(Values& dots, Values& gradients) const {
    if (problem_.bias.exists()) {
      FUSEGRAD_UNROLL
      for (int i = 0; i < kCount; ++i) dots[i] = std::fma(dots[i], alpha_, slot(i));
    } else {
      FUSEGRAD_UNROLL
      for (int i = 0; i < kCount; ++i) dots[i] *= alpha_;
    }
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount; ++i)
      Activation::template apply<kDifferentiates>(dots[i], gradients[i]);
    if (!is_masked_) return;
    seen_.keep(dots);
    if constexpr (kDifferentiates) seen_.keep(gradients);
  }

 private:
  const Problem& problem_;
  bool owns_keys_;
  Sequence sequence_;
  Mask mask_;
  int first_;
  Real alpha_;
  Real* biases_;
  int walked_ = 0;
  bool is_masked_ = false;
  SeenPairs seen_;
};

// Rounds a thread's sums into the columns from `first_column` on of the block's rows.
template <class T, int kCount>
FUSEGRAD_DEVICE void store_sums(const Wide<T> (&sums)[kCount], double factor, const Rows& rows,
                                const Sequence& sequence, int head, int first, int first_column) {
  const auto wide_factor = static_cast<Wide<T>>(factor);
  const int columns = rows.width - first_column - cuda::product_column(0);
  const bool has_pairs = rows.access_bytes >= 2 * int{sizeof(T)};
  FUSEGRAD_UNROLL
  for (int half = 0; half < 4; half += 2) {
    if (first + own_row(half) >= sequence.length || columns <= 0) continue;
    T* to = rows.at<T>(sequence, first + own_row(half), head) + (rows.width - columns);
    FUSEGRAD_UNROLL
    for (int i = half; i < kCount; i += 4) {
      const int column = i / 4 * 8;
      const auto pair =
          cuda::Run<T, 2>::rounded({wide_factor * sums[i], wide_factor * sums[i + 1]});
      if (has_pairs) {
        if (column < columns) pair.store(to + column);
        continue;
      }
      struct Both {
        T first, second;
      };
      if (column < columns) to[column] = bit_cast<Both>(pair).first;
      if (column + 1 < columns) to[column + 1] = bit_cast<Both>(pair).second;
    }
  }
}

}  // namespace fusegrad::attention::gpu
