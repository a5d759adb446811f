// The pass that owns rows of `x` and walks the classes, with a running softmax.
#pragma once

#include <cfloat>
#include <cmath>

#include "ops/linear_cross_entropy/sweeps/step.h"

namespace fusegrad::cross_entropy::sweeps {

struct Summary {
  static constexpr bool kOwnsClasses = false;

  const float* bias;
  const int32_t* targets;
  float* target_logits;
  int classes;
  float scale;

  struct Column {
    float bias;
    bool exists;
  };

  [[nodiscard]] FUSEGRAD_DEVICE Column column(int index, bool exists) const {
    return {exists && bias != nullptr ? bias[index] : 0, exists};
  }

  template <class T, int kStep>
  struct Columns {
    alignas(16) float biases[kStep];

    FUSEGRAD_DEVICE void set(int index, Column column, const Summary& pass, float /*unit*/) {
      // A tile's padding is no class.
      biases[index] = column.exists ? pass.scale * Base<T>::kFromNatural * column.bias : -INFINITY;
    }
  };

  template <class T>
  FUSEGRAD_DEVICE float unit_of_weights(float* /*scratch*/) const {
    return 1;
  }

  template <class T, int kStep>
  class Rows {
    using Dots = float[kStep / 2];

   public:
    FUSEGRAD_DEVICE Rows(const Summary& pass, int row, int rows) : pass_(pass), row_(row) {
      for (int half = 0; half < 2; ++half) {
        const int own = row + 8 * half;
        targets_[half] = own < rows ? pass.targets[own] : -1;
        if (own < rows && targets_[half] < 0) pass.target_logits[own] = -INFINITY;
      }
    }

    template <class Weights, int kCount>
    FUSEGRAD_DEVICE void weigh(Dots& dots, const Columns<T, kStep>& columns, int first,
                               Weights& weights, float (&sums)[kCount]) {
      const float scale = pass_.scale * Base<T>::kFromNatural;
      if (pass_.bias != nullptr || pass_.classes - first < kStep) {
        for_each_dot(columns.biases,
                     [&](int i, float bias) { dots[i] = std::fma(dots[i], scale, bias); });
      } else {
        FUSEGRAD_UNROLL
        for (float& dot : dots) dot *= scale;
      }
      take_out_targets(dots, first);
      raise_tops(dots, sums);
      const float floors[2]{floor_of(tops_[0]), floor_of(tops_[1])};
      float added[4]{};
      FUSEGRAD_UNROLL
      for (int i = 0; i < kStep / 2; ++i) {
        dots[i] = Base<T>::power(dots[i] - floors[half_of(i)]);
        added[i % 4] = i < 4 ? dots[i] : added[i % 4] + dots[i];
      }
      totals_[0] += added[0] + added[1];
      totals_[1] += added[2] + added[3];
      weights.round(dots);
    }

    template <int kCount>
    FUSEGRAD_DEVICE void finish(float (&sums)[kCount], RowFloats (&floats)[2], float /*unit*/) {
      float factors[2];
      for (int half = 0; half < 2; ++half) {
        const float total = sum_across_row(static_cast<float>(totals_[half]));
        const float top = tops_[half];
        floats[half] = {total * Base<T>::power(floor_of(top) - top), top * Base<T>::kToNatural};
        factors[half] = total == 0 ? 0 : cuda::reciprocal(total);
      }
      scale_rows(sums, factors);
    }

   private:
    // A logit's weight is the base to its excess over this. The largest is then about 2^7 in 16
    // bits, so that small ones survive in float16.
    static FUSEGRAD_DEVICE float floor_of(float top) { return Base<T>::kIsTwo ? top - 7 : top; }

    template <int kCount>
    static FUSEGRAD_DEVICE void scale_rows(float (&sums)[kCount], const float (&factors)[2]) {
      FUSEGRAD_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] *= factors[half_of(i)];
    }

    FUSEGRAD_DEVICE void take_out_targets(Dots& dots, int first) const {
      FUSEGRAD_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int place = targets_[half] - first - cuda::product_column(0);
        // The thread has the first two of every eight columns from its own.
        if ((place & ~(kStep - 8 + 1)) != 0) continue;
        float logit = 0;
        FUSEGRAD_UNROLL
        for (int i = 2 * half; i < kStep / 2; i += i % 2 == 0 ? 1 : 3) {
          const bool is_target = place == i / 4 * 8 + i % 2;
          logit = is_target ? dots[i] : logit;
          dots[i] = is_target ? -INFINITY : dots[i];
        }
        pass_.target_logits[row_ + 8 * half] = logit * Base<T>::kToNatural;
      }
    }

    template <int kCount>
    FUSEGRAD_DEVICE void raise_tops(const Dots& logits, float (&sums)[kCount]) {
      float peaks[4]{logits[0], logits[1], logits[2], logits[3]};
      FUSEGRAD_UNROLL
      for (int i = 4; i < kStep / 2; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], logits[i]);
      const float own[2]{fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])};
      if (cuda::ballot(own[0] > tops_[0] || own[1] > tops_[1]) == 0) return;
      float factors[2];
      for (int half = 0; half < 2; ++half) {
        const float top =
            across_row(fmaxf(tops_[half], own[half]), [](float a, float b) { return fmaxf(a, b); });
        factors[half] = Base<T>::power(floor_of(tops_[half]) - floor_of(top));
        tops_[half] = top;
        totals_[half] *= factors[half];
      }
      scale_rows(sums, factors);
    }

    const Summary& pass_;
    int row_;
    int targets_[2];
    float tops_[2]{-FLT_MAX, -FLT_MAX};
    typename Base<T>::Total totals_[2]{};
  };
};

}  // namespace fusegrad::cross_entropy::sweeps
