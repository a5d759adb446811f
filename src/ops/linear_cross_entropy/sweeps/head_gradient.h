// The pass that owns classes and walks the rows of `x`, each weighted by its logit's slope.
#pragma once

#include <cmath>

#include "ops/linear_cross_entropy/sweeps/step.h"
#include "ops/linear_cross_entropy/sweeps/sweeps.h"

namespace fusegrad::cross_entropy::sweeps {

struct HeadGradient {
  static constexpr bool kOwnsClasses = true;

  const float* bias;
  const int32_t* targets;
  const int32_t* count;
  Slopes slopes;
  float scale;
  bool sums_slopes;

  struct Column {
    float top;
    float of_top;
    int32_t target;
    float of_target;
  };

  [[nodiscard]] FUSEGRAD_DEVICE Column column(int row, bool exists) const {
    if (!exists) return {INFINITY, 0, -1, 0};
    return {slopes.tops[row], slopes.of_tops[row], targets[row], slopes.of_targets[row]};
  }

  // But for the target's, a slope is the factor times exp(logit - floor). In 16 bits the floor
  // takes in the factor's size, which leaves only a sign to apply unless the floor is too large to
  // hold it.
  template <class T, int kStep>
  struct Columns {
    alignas(16) float floors[kStep];
    float factors[kStep];
    int32_t targets[kStep];
    float of_targets[kStep];

    FUSEGRAD_DEVICE void set(int index, const Column& column, const HeadGradient& /*pass*/,
                             float unit) {
      const float units = Base<T>::kIsTwo ? cuda::reciprocal(unit) : 1;
      float factor = column.of_top * units;
      float floor = column.top;
      if (factor == 0) {
        // Without other classes, their logits may be -inf too.
        floor = INFINITY;
      } else if constexpr (Base<T>::kIsTwo) {
        const float size = log2f(fabsf(factor)) * kLogOf2;
        floor -= size;
        factor = copysignf(cuda::quick_exp(floor - column.top + size), factor);
      }
      floors[index] = floor;
      factors[index] = factor;
      targets[index] = column.target;
      of_targets[index] = column.of_target * units;
    }
  };

  // In float16, a power of two that brings the largest slope to about 2^14. The block calls it.
  template <class T>
  FUSEGRAD_DEVICE float unit_of_weights(float* scratch) const {
    if constexpr (!std::is_same_v<T, Float16>) return 1;
    float largest = 0x1p-100F;
    for (int row = cuda::thread_x(), rows = *count; row < rows; row += cuda::threads_x()) {
      largest = fmaxf(largest, fmaxf(fabsf(slopes.of_tops[row]), fabsf(slopes.of_targets[row])));
    }
    for (int mask = 1; mask < kWarpSize; mask *= 2)
      largest = fmaxf(largest, cuda::shuffle_xor(largest, mask));
    if (cuda::thread_x() % kWarpSize == 0) scratch[cuda::thread_x() / kWarpSize] = largest;
    cuda::sync_block();
    for (int warp = 0; warp < cuda::threads_x() / kWarpSize; ++warp)
      largest = fmaxf(largest, scratch[warp]);
    constexpr uint32_t kExponent = 0x7F800000;
    return bit_cast<float>(bit_cast<uint32_t>(largest) & kExponent) * 0x1p-14F;
  }

  template <class T, int kStep>
  class Rows {
    using Dots = float[kStep / 2];
    using Table = Columns<T, kStep>;

   public:
    FUSEGRAD_DEVICE Rows(const HeadGradient& pass, int row, int rows) : pass_(pass), row_(row) {
      for (int half = 0; half < 2; ++half) {
        const int own = row + 8 * half;
        biases_[half] = pass.bias != nullptr && own < rows ? scale() * pass.bias[own] : 0;
      }
    }

    template <class Weights, int kCount>
    FUSEGRAD_DEVICE void weigh(Dots& dots, const Table& columns, int /*first*/, Weights& weights,
                               float (&/*sums*/)[kCount]) {
      const auto logit = [&](int i) { return std::fma(dots[i], scale(), biases_[half_of(i)]); };
      if (Base<T>::kIsTwo && !any_of(columns.floors, is_coarse)) [[likely]] {
        for_each_dot(columns.floors, [&](int i, float floor) {
          dots[i] = Base<T>::power(std::fma(floor, -kLog2OfE, logit(i)));
        });
      } else {
        // The top class's logit rounds as its top did, however large they are.
        for_each_dot(columns.floors, [&](int i, float floor) {
          dots[i] = cuda::quick_exp2((logit(i) * Base<T>::kToNatural - floor) * kLog2OfE);
        });
        for_each_dot(columns.factors, [&](int i, float factor) {
          dots[i] *= Base<T>::kIsTwo ? fabsf(factor) : factor;
        });
      }
      if constexpr (sizeof(T) == 2) {
        // The rare cases are mended after rounding, when there are registers to spare.
        weights.round(dots);
        if (any_of(columns.factors, [](float factor) { return factor < 0; }))
          give_signs(columns, weights);
        if (has_targets(columns)) put_in_targets(columns, weights);
        add_up([&](int i) { return cuda::unpack_half<T>(weights.pair(i / 4, half_of(i)), i % 2); });
      } else {
        if (has_targets(columns)) {
          for_each_dot(columns.of_targets, [&](int i, float slope) {
            if (columns.targets[cuda::product_column(i)] == row_ + 8 * half_of(i)) dots[i] = slope;
          });
        }
        add_up([&](int i) { return dots[i]; });
        weights.round(dots);
      }
    }

    template <int kCount>
    FUSEGRAD_DEVICE void finish(float (&sums)[kCount], RowFloats (&d_bias)[2], float unit) const {
      const float factor = pass_.scale * unit;
      for (int half = 0; half < 2; ++half)
        d_bias[half] = {factor * sum_across_row(static_cast<float>(totals_[half])), 0};
      FUSEGRAD_UNROLL
      for (float& sum : sums) sum *= factor;
    }

   private:
    [[nodiscard]] FUSEGRAD_DEVICE float scale() const {
      return pass_.scale * Base<T>::kFromNatural;
    }

    // Whether its rounding would show in 16 bits.
    static FUSEGRAD_DEVICE bool is_coarse(float floor) {
      return fabsf(floor) > 512 && floor != INFINITY;
    }

    // Among the warp's 16 classes.
    [[nodiscard]] FUSEGRAD_DEVICE bool has_targets(const Table& columns) const {
      return any_of(columns.targets, [&](int32_t target) { return (target ^ row_) >> 4 == 0; });
    }

    template <class Weights>
    static FUSEGRAD_DEVICE void give_signs(const Table& columns, Weights& weights) {
      FUSEGRAD_UNROLL
      for (int eighth = 0; eighth < kStep / 8; ++eighth) {
        const auto factors = pair_in(columns.factors, eighth);
        const uint32_t signs = cuda::pack_halves<BFloat16>(factors[0], factors[1]) & 0x80008000;
        for (int half = 0; half < 2; ++half) weights.pair(eighth, half) ^= signs;
      }
    }

    template <class Weights>
    FUSEGRAD_DEVICE void put_in_targets(const Table& columns, Weights& weights) const {
      FUSEGRAD_UNROLL
      for (int eighth = 0; eighth < kStep / 8; ++eighth) {
        const auto targets = pair_in(columns.targets, eighth);
        const auto slopes = pair_in(columns.of_targets, eighth);
        const uint32_t rounded = cuda::pack_halves<T>(slopes[0], slopes[1]);
        for (int half = 0; half < 2; ++half) {
          const int own = row_ + 8 * half;
          const uint32_t mask =
              (targets.words[0] == own ? 0xFFFFU : 0) | (targets.words[1] == own ? 0xFFFF0000U : 0);
          uint32_t& pair = weights.pair(eighth, half);
          pair = (pair & ~mask) | (rounded & mask);
        }
      }
    }

    template <class Slope>
    FUSEGRAD_DEVICE void add_up(Slope slope_at) {
      if (!pass_.sums_slopes) return;
      float added[2]{};
      FUSEGRAD_UNROLL
      for (int i = 0; i < kStep / 2; ++i) added[half_of(i)] += slope_at(i);
      for (int half = 0; half < 2; ++half) totals_[half] += added[half];
    }

    template <class Entry, class Test>
    static FUSEGRAD_DEVICE bool any_of(const Entry (&table)[kStep], Test test) {
      constexpr int kEach = kStep / kWarpSize;
      const int lane = cuda::unhoisted(cuda::thread_x()) & (kWarpSize - 1);
      const auto some = cuda::Run<Entry, kEach>::load(table + kEach * lane);
      bool holds = false;
      for (const Entry entry : some.words) holds |= test(entry);
      return cuda::ballot(holds) != 0;
    }

    const HeadGradient& pass_;
    int row_;
    float biases_[2];
    typename Base<T>::Total totals_[2]{};
  };
};

}  // namespace fusegrad::cross_entropy::sweeps
