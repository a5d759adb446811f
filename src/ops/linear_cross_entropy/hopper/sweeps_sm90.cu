// The two passes of sweep.h. They take logits to the base 2.
#include <cfloat>

#include "ops/linear_cross_entropy/hopper/sweep.h"

namespace fusegrad::cross_entropy::hopper {
namespace {

// Owns rows of `x` and walks the classes, with a running softmax.
struct Summary {
  static constexpr Merging kMerging = Merging::kSoftmax;

  const float* bias;
  const int32_t* targets;
  float* target_logits;
  int classes;
  float scale;

  struct Columns {
    alignas(16) float biases[kSweepRows];

    FUSEGRAD_DEVICE void set(int index, float bias) { biases[index] = bias; }
  };

  template <class T>
  FUSEGRAD_DEVICE float unit_of_weights(float* /*scratch*/) const {
    return 1;
  }

  // A tile's padding is no class.
  [[nodiscard]] FUSEGRAD_DEVICE float column(int index, bool exists, float /*unit*/) const {
    if (!exists) return -INFINITY;
    return bias == nullptr ? 0 : scale * kLog2OfE * bias[index];
  }

  class Rows {
   public:
    FUSEGRAD_DEVICE Rows(const Summary& pass, int row, int rows) : pass_(pass), row_(row) {
      for (int half = 0; half < 2; ++half) {
        const int own = row + 8 * half;
        targets_[half] = own < rows ? pass.targets[own] : -1;
        if (own < rows && targets_[half] < 0) pass.target_logits[own] = -INFINITY;
      }
    }

    template <class T, int kCount>
    FUSEGRAD_DEVICE void weigh(Dots& dots, const Columns& columns, int first, Weights<T>& weights,
                               float (&sums)[kCount]) {
      const float scale = pass_.scale * kLog2OfE;
      if (pass_.bias != nullptr || pass_.classes - first < kSweepRows) {
        for_each_dot(columns.biases,
                     [&](int i, float bias) { dots[i] = std::fma(dots[i], scale, bias); });
      } else {
        FUSEGRAD_UNROLL
        for (float& dot : dots) dot *= scale;
      }
      take_out_targets(dots, first);
      raise_floors(dots, sums);
      float added[4]{};
      FUSEGRAD_UNROLL
      for (int i = 0; i < kSweepRows / 2; ++i) {
        dots[i] = cuda::quick_exp2(dots[i] - floors_[half_of(i)]);
        added[i % 4] = i < 4 ? dots[i] : added[i % 4] + dots[i];
      }
      totals_[0] += added[0] + added[1];
      totals_[1] += added[2] + added[3];
      weights.round(dots);
    }

    template <int kCount>
    FUSEGRAD_DEVICE void finish(float (&sums)[kCount], float (&others)[2], float /*unit*/) {
      float factors[2];
      for (int half = 0; half < 2; ++half) {
        const float total = sum_across_row(totals_[half]);
        others[half] = (floors_[half] + log2f(total)) * kLogOf2;
        factors[half] = total == 0 ? 0 : cuda::reciprocal(total);
      }
      scale_rows(sums, factors);
    }

   private:
    // The largest weight is 2 to this, so that small ones survive in float16.
    static constexpr float kHeadroom = 7;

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
        if ((place & ~(kSweepRows - 8 + 1)) != 0) continue;
        float logit = 0;
        FUSEGRAD_UNROLL
        for (int i = 2 * half; i < kSweepRows / 2; i += i % 2 == 0 ? 1 : 3) {
          const bool is_target = place == i / 4 * 8 + i % 2;
          logit = is_target ? dots[i] : logit;
          dots[i] = is_target ? -INFINITY : dots[i];
        }
        pass_.target_logits[row_ + 8 * half] = logit * kLogOf2;
      }
    }

    template <int kCount>
    FUSEGRAD_DEVICE void raise_floors(const Dots& logits, float (&sums)[kCount]) {
      float peaks[4]{logits[0], logits[1], logits[2], logits[3]};
      FUSEGRAD_UNROLL
      for (int i = 4; i < kSweepRows / 2; ++i) peaks[i % 4] = fmaxf(peaks[i % 4], logits[i]);
      float wanted[2]{fmaxf(peaks[0], peaks[1]) - kHeadroom, fmaxf(peaks[2], peaks[3]) - kHeadroom};
      if (cuda::ballot(wanted[0] > floors_[0] || wanted[1] > floors_[1]) == 0) return;
      float factors[2];
      for (int half = 0; half < 2; ++half) {
        const float floor = across_row(fmaxf(floors_[half], wanted[half]),
                                       [](float a, float b) { return fmaxf(a, b); });
        factors[half] = cuda::quick_exp2(floors_[half] - floor);
        floors_[half] = floor;
        totals_[half] *= factors[half];
      }
      scale_rows(sums, factors);
    }

    const Summary& pass_;
    int row_;
    int targets_[2];
    // A logit's weight is 2 to its excess over its row's floor.
    float floors_[2]{-FLT_MAX, -FLT_MAX};
    float totals_[2]{};
  };
};

// Owns classes and walks the rows of `x`, each weighted by its logit's slope.
struct HeadGradient {
  static constexpr Merging kMerging = Merging::kSum;

  const float* bias;
  const int32_t* targets;
  const int32_t* count;
  Slopes slopes;
  float scale;
  bool sums_slopes;

  // A slope is 2^(logit - floor) with this sign bit, but for the target's.
  struct Column {
    float floor;
    uint32_t sign;
    int32_t target;
    float d_target;
  };

  struct Columns {
    alignas(16) float floors[kSweepRows];
    uint32_t signs[kSweepRows];
    int32_t targets[kSweepRows];
    float d_targets[kSweepRows];

    FUSEGRAD_DEVICE void set(int index, const Column& column) {
      floors[index] = column.floor;
      signs[index] = column.sign;
      targets[index] = column.target;
      d_targets[index] = column.d_target;
    }
  };

  // In float16, a power of two that brings the largest slope to about 2^14. The block calls it.
  template <class T>
  FUSEGRAD_DEVICE float unit_of_weights(float* scratch) const {
    if constexpr (!std::is_same_v<T, Float16>) return 1;
    float largest = 0x1p-100F;
    for (int row = cuda::thread_x(), rows = *count; row < rows; row += kSweepThreads) {
      largest =
          fmaxf(largest, fmaxf(fabsf(slopes.d_others[row]), fabsf(slopes.d_target_logits[row])));
    }
    for (int mask = 1; mask < kWarpSize; mask *= 2)
      largest = fmaxf(largest, cuda::shuffle_xor(largest, mask));
    if (cuda::lane() == 0) scratch[cuda::thread_x() / kWarpSize] = largest;
    cuda::sync_block();
    for (int warp = 0; warp < kSweepThreads / kWarpSize; ++warp)
      largest = fmaxf(largest, scratch[warp]);
    constexpr uint32_t kExponent = 0x7F800000;
    return bit_cast<float>(bit_cast<uint32_t>(largest) & kExponent) * 0x1p-14F;
  }

  [[nodiscard]] FUSEGRAD_DEVICE Column column(int row, bool exists, float unit) const {
    if (!exists) return {INFINITY, 0, -1, 0};
    const float units = cuda::reciprocal(unit);
    const float others = slopes.others[row];
    const float d_others = slopes.d_others[row] * units;
    // Without other classes, their logits are -inf too.
    return {others == -INFINITY ? INFINITY : std::fma(others, kLog2OfE, -log2f(fabsf(d_others))),
            d_others < 0 ? 1U << 31 : 0, targets[row], slopes.d_target_logits[row] * units};
  }

  class Rows {
   public:
    FUSEGRAD_DEVICE Rows(const HeadGradient& pass, int row, int rows) : pass_(pass), row_(row) {
      for (int half = 0; half < 2; ++half) {
        const int own = row + 8 * half;
        biases_[half] =
            pass.bias != nullptr && own < rows ? pass.scale * kLog2OfE * pass.bias[own] : 0;
      }
    }

    template <class T, int kCount>
    FUSEGRAD_DEVICE void weigh(Dots& dots, const Columns& columns, int /*first*/,
                               Weights<T>& weights, float (&/*sums*/)[kCount]) {
      const float scale = pass_.scale * kLog2OfE;
      for_each_dot(columns.floors, [&](int i, float floor) {
        dots[i] = cuda::quick_exp2(std::fma(dots[i], scale, biases_[half_of(i)]) - floor);
      });
      // The rare cases are mended after rounding, when there are registers to spare.
      weights.round(dots);
      if (any_of(columns.signs, [](uint32_t sign) { return sign != 0; }))
        give_signs(columns, weights);
      // A warp has 16 classes.
      if (any_of(columns.targets, [&](int32_t target) { return (target ^ row_) >> 4 == 0; })) {
        put_in_targets(columns, weights);
      }
      if (pass_.sums_slopes) add_up(weights);
    }

    template <int kCount>
    FUSEGRAD_DEVICE void finish(float (&sums)[kCount], float (&d_bias)[2], float unit) const {
      const float factor = pass_.scale * unit;
      for (int half = 0; half < 2; ++half) d_bias[half] = factor * sum_across_row(totals_[half]);
      FUSEGRAD_UNROLL
      for (float& sum : sums) sum *= factor;
    }

   private:
    template <class T>
    static FUSEGRAD_DEVICE void give_signs(const Columns& columns, Weights<T>& weights) {
      FUSEGRAD_UNROLL
      for (int eighth = 0; eighth < kSweepRows / 8; ++eighth) {
        const auto signs = pair_in(columns.signs, eighth);
        for (int half = 0; half < 2; ++half)
          weights.pair(eighth, half) ^= signs.words[0] >> 16 | signs.words[1];
      }
    }

    template <class T>
    FUSEGRAD_DEVICE void put_in_targets(const Columns& columns, Weights<T>& weights) const {
      FUSEGRAD_UNROLL
      for (int eighth = 0; eighth < kSweepRows / 8; ++eighth) {
        const auto targets = pair_in(columns.targets, eighth);
        const auto slopes = pair_in(columns.d_targets, eighth);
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

    template <class T>
    FUSEGRAD_DEVICE void add_up(Weights<T>& weights) {
      float added[2]{};
      FUSEGRAD_UNROLL
      for (int i = 0; i < kSweepRows / 2; ++i) {
        added[half_of(i)] += cuda::unpack_half<T>(weights.pair(i / 4, half_of(i)), i % 2);
      }
      for (int half = 0; half < 2; ++half) totals_[half] += added[half];
    }

    template <class Entry, class Test>
    static FUSEGRAD_DEVICE bool any_of(const Entry (&table)[kSweepRows], Test test) {
      const auto four = cuda::Run<Entry, 4>::load(table + 4 * cuda::Lane{}.index);
      bool holds = false;
      for (const Entry entry : four.words) holds |= test(entry);
      return cuda::ballot(holds) != 0;
    }

    const HeadGradient& pass_;
    int row_;
    float biases_[2];
    float totals_[2]{};
  };
};

}  // namespace

void summarise(const Context& context, const Logits& logits, const Summaries& summaries) {
  sweep(context, logits, Side::of_x(logits), Side::of_weight(logits),
        Summary{logits.bias, logits.targets, summaries.target_logits,
                static_cast<int>(logits.classes), logits.scale},
        {summaries.mean_rows, DType::kFloat32, logits.width, summaries.others});
}

void differentiate_head(const Context& context, const Logits& logits, const Slopes& slopes,
                        const HeadGradients& gradients) {
  sweep(context, logits, Side::of_weight(logits), Side::of_x(logits),
        HeadGradient{logits.bias, logits.targets, logits.count, slopes, logits.scale,
                     gradients.d_bias != nullptr},
        {gradients.d_weight, gradients.dtype, logits.width, gradients.d_bias});
}

}  // namespace fusegrad::cross_entropy::hopper
