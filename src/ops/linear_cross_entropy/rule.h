// What a row's loss and its derivatives are, given a few sums over its logits. For both devices.
//
// The target is kept apart from the other classes, so nothing cancels as its probability nears 1.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/floats.h"
#include "fusegrad/linear_cross_entropy.h"

namespace fusegrad::cross_entropy {

using Result = LinearCrossEntropy::Result;

template <class Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

struct Totals {
  // Of the rows that are not ignored.
  int32_t count;
  // What each row's loss is multiplied by: 1, or for a mean one over the weight of the targets.
  // It is 0 if nothing counts.
  double share;
  // The sum of the classes' weights.
  double weight;
  // The power of two by which slopes are stored too large, so that float16 keeps the small ones.
  double boost;
};

// The rows that count are packed to the front, in their order, and each has a place there.
struct Packing {
  int64_t rows = 0;
  // By row, its place; by place, its row. Either is -1 if there is none.
  int32_t* places = nullptr;
  int32_t* sources = nullptr;
  // By place. -1 is no class.
  int32_t* targets = nullptr;
  Totals* totals = nullptr;
};

template <class Real>
struct Tally {
  // The other classes' exp(logit - top) add up to `sum`.
  Real top;
  Real sum;
  // The target's logit, or 0.
  Real own;
  // The sum of weight * (logit - pivot), if there is smoothing.
  Real weighted;

  // No logit is above it, so the terms of `weighted` do not cancel.
  [[nodiscard]] FUSEGRAD_INLINE Real pivot() const { return greater(top, own); }
  [[nodiscard]] FUSEGRAD_INLINE Real others() const { return top + std::log(sum); }
  // The log of the odds against the target.
  [[nodiscard]] FUSEGRAD_INLINE Real margin() const { return (top - own) + std::log(sum); }
};

// The derivative by a logit is `of_others` times its softmax among the other classes, or `of_own`
// for the target; plus `of_weight` times its class's weight.
template <class Real>
struct RowSlopes {
  Real of_others;
  Real of_own;
  Real of_weight;
};

// Its pointers are to the accumulation type.
struct Rule {
  Result result = Result::kMean;
  int64_t classes = 0;
  double smoothing = 0;
  double scale = 1;
  // 0 is none.
  double cap = 0;
  // Either may be null. Both are aligned, and padded to whole packs of 8.
  const void* bias = nullptr;
  const void* weights = nullptr;
  // The gradient of the result. Null stands for ones.
  const void* upstream = nullptr;

  // How many results a row has to itself.
  [[nodiscard]] FUSEGRAD_INLINE int per_row() const {
    return result == Result::kSummaries ? 3 : result == Result::kLosses ? 1 : 0;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool allows(int64_t target) const {
    return (result == Result::kSummaries ? -1 : 0) <= target && target < classes;
  }

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real weight_of(int64_t target) const {
    return weights == nullptr || target < 0 ? 1 : static_cast<const Real*>(weights)[target];
  }

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real upstream_of(int64_t row, int part = 0) const {
    return upstream == nullptr ? 1 : static_cast<const Real*>(upstream)[row * per_row() + part];
  }

  // One thread takes it for each row, so it can afford to round only once.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE double loss(const Totals& totals, const Tally<Real>& tally,
                                            int target) const {
    const double margin = Tally<double>{tally.top, tally.sum, tally.own, 0}.margin();
    const double surprise = greater(margin, 0.0) + std::log1p(std::exp(-magnitude(margin)));
    const double plain = weight_of<Real>(target) * surprise;
    if (smoothing == 0) return plain;
    const double of_pivot = tally.own >= tally.top
                                ? surprise
                                : std::log(tally.sum + std::exp(double{tally.own} - tally.top));
    return (1 - smoothing) * plain +
           each_class<double>() * (totals.weight * of_pivot - tally.weighted);
  }

  // Without the row's `share`, and with the `boost`.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE RowSlopes<Real> slopes(const Totals& totals,
                                                       const Tally<Real>& tally, int64_t row,
                                                       int target) const {
    const auto boost = static_cast<Real>(totals.boost);
    const Real given = upstream_of<Real>(row) * boost;
    if (result == Result::kSummaries) {
      return {tally.others() == -kInfinity<Real> ? 0 : given,
              target < 0 ? 0 : upstream_of<Real>(row, 1) * boost,
              smoothing == 0 ? 0 : upstream_of<Real>(row, 2) * boost};
    }
    const Real margin = tally.margin();
    const Real miss = 1 / (1 + std::exp(-margin));
    const Real hit = 1 / (1 + std::exp(margin));
    const Real on_target = static_cast<Real>(1 - smoothing) * weight_of<Real>(target);
    const Real on_all = each_class<Real>() * static_cast<Real>(totals.weight);
    return {given * (on_target + on_all) * miss, given * (on_all * hit - on_target * miss),
            -given * each_class<Real>()};
  }

 private:
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real each_class() const {
    return static_cast<Real>(smoothing) / static_cast<Real>(classes);
  }
};

}  // namespace fusegrad::cross_entropy
