// What a thread does with its share of a tile of scores: the bias, the mask, SiLU and its slope.
// Its share is that of core/cuda/mma.h: two own rows, and two of every eight walked ones.
#pragma once

#include <cmath>

#include "core/cuda/mma.h"
#include "core/cuda/run.h"
#include "ops/attention/plan.h"

namespace fusegrad::attention::gpu {

// The warp's first own row, counted from the block's.
FUSEGRAD_DEVICE int warp_row() { return cuda::thread_x() / kWarpSize * kWarpRows; }

// The own row of the thread's value i.
FUSEGRAD_DEVICE int own_row(int i) {
  return warp_row() + cuda::thread_x() % kWarpSize / 4 + i / 2 % 2 * 8;
}

// Or the compiler would keep all that follows from it in registers, for the whole walk.
FUSEGRAD_DEVICE int unhoisted(int value) {
  auto word = static_cast<uint32_t>(value);
  cuda::forget(word);
  return static_cast<int>(word);
}

template <class T, int kStep, bool kIsExact>
class Scores {
 public:
  using Real = Wide<T>;
  static constexpr int kCount = kStep / 2;
  using Values = Real[kCount];

  // `first` is the block's first own row. `biases` has room for a number for each of its pairs.
  FUSEGRAD_DEVICE Scores(const Problem& problem, bool owns_keys, const Sequence& sequence,
                         int first, void* biases)
      : problem_(problem),
        owns_keys_(owns_keys),
        sequence_(sequence),
        mask_(problem.mask_of(sequence)),
        first_(first),
        alpha_(static_cast<Real>(problem.alpha) * kFactor),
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
    if (!is_masked_) return;
    FUSEGRAD_UNROLL
    for (int half = 0; half < 2; ++half) {
      seen_[half] =
          reach_of(unhoisted(own_row(2 * half)), 1).bits_from(walked) >> cuda::product_column(0);
    }
  }

  // Reads the tile's bias and dense mask. The loop is rolled, and so keeps its results in memory.
  FUSEGRAD_DEVICE void read_pairs(int head) {
    if (!problem_.has_pair_inputs()) return;
    for_each_pair([&](int value, int i, int j) {
      const Bias& bias = problem_.bias;
      slot(value) = kFactor * bias.at<Real>(sequence_, head, i, j, bias.bucket(sequence_, i, j));
      if (problem_.dense_mask_hides(sequence_, i, j)) hide(value);
    });
  }

  // Calls `visit(value, query, key)` for each value. An item past the end stands as the last one.
  template <class Visit>
  FUSEGRAD_DEVICE void for_each_pair(Visit visit) const {
    const int last = sequence_.length - 1;
    const int first = first_ + unhoisted(own_row(0));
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
  [[nodiscard]] FUSEGRAD_DEVICE bool is_seen(int value) const {
    return (seen_[value / 2 % 2] >> bit_of(value) & 1) != 0;
  }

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
    for (int i = 0; i < kCount; ++i) {
      const Real sigmoid = apply_silu(dots[i]);
      if constexpr (kDifferentiates) gradients[i] *= std::fma(dots[i], 1 - sigmoid, sigmoid);
    }
    if (!is_masked_) return;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      dots[i] = is_seen(i) ? dots[i] : 0;
      if constexpr (kDifferentiates) gradients[i] = is_seen(i) ? gradients[i] : 0;
    }
  }

 private:
  // silu(x) = h * tanh(h) + h with h = x / 2 takes one special function and not two. But it cancels
  // for a negative x, which only bfloat16's own rounding hides.
  static constexpr bool kUsesTanh = std::is_same_v<T, BFloat16>;
  static constexpr Real kFactor = kUsesTanh ? 0.5 : 1;

  // Returns the sigmoid.
  static FUSEGRAD_DEVICE Real apply_silu(Real& x) {
    if constexpr (kUsesTanh) {
      const float tanh = cuda::quick_tanh(x);
      x = std::fma(x, tanh, x);
      return std::fma(tanh, 0.5F, 0.5F);
    } else {
      Real sigmoid = 0;
      if constexpr (kIsExact) {
        sigmoid = cuda::reciprocal(1 + std::exp(-x));
      } else {
        sigmoid = cuda::reciprocal(1 + cuda::quick_exp(-x));
      }
      x *= sigmoid;
      return sigmoid;
    }
  }

  static FUSEGRAD_DEVICE int bit_of(int value) { return value / 4 * 8 + value % 2; }

  // A select, since an index that is not constant would move the words out of registers.
  FUSEGRAD_DEVICE void hide(int value) {
    const uint64_t bit = uint64_t{1} << bit_of(value);
    seen_[0] &= value / 2 % 2 == 0 ? ~bit : ~uint64_t{0};
    seen_[1] &= value / 2 % 2 == 1 ? ~bit : ~uint64_t{0};
  }

  const Problem& problem_;
  bool owns_keys_;
  Sequence sequence_;
  Mask mask_;
  int first_;
  Real alpha_;
  Real* biases_;
  int walked_ = 0;
  bool is_masked_ = false;
  uint64_t seen_[2]{};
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
