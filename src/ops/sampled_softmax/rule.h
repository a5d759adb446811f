// From a query's dot products to its loss, whichever way its negatives come.
//
// The passes work on scores, which are logits times the temperature. So a plain dot product is its
// own score, and differences are taken before anything can overflow.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "ops/embedding/operands.h"

namespace fusegrad::sampled_softmax {

template <class Real>
inline constexpr Real kNoScore = -std::numeric_limits<Real>::infinity();

// A number in both accumulation types, so that a kernel reads it without converting it.
struct Constant {
  double in_double = 0;
  float in_float = 0;

  Constant() = default;
  Constant(double value) : in_double(value), in_float(static_cast<float>(value)) {}

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real as() const {
    return sizeof(Real) == 8 ? static_cast<Real>(in_double) : in_float;
  }
};

// Its pointers are to numbers of the accumulation type, and any may be null.
struct Rule {
  // One for each query. With positive rows and no `log_q` they may lie outside the table.
  embedding::Ids positives;
  bool checks_positives = true;
  Constant temperature;
  // Its inverse.
  Constant sharpness;
  const void* log_q = nullptr;
  bool removes_hits = true;
  Constant hit_score;
  const void* weights = nullptr;
  bool is_mean = true;
  const void* total_weight = nullptr;

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE bool ignores(int64_t query) const {
    return weights != nullptr && static_cast<const Real*>(weights)[query] == 0;
  }

  // What the query's loss is multiplied by.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real share_of(int64_t query) const {
    if (weights == nullptr) return is_mean ? 1 / static_cast<Real>(positives.count) : 1;
    const Real weight = static_cast<const Real*>(weights)[query];
    return is_mean ? weight / *static_cast<const Real*>(total_weight) : weight;
  }

  // What `log_q` takes from that id's score.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real shift_of(int64_t id) const {
    if (log_q == nullptr) return 0;
    return static_cast<const Real*>(log_q)[positives.allows(id) ? id : 0] * temperature.as<Real>();
  }

  // `loss` is the query's share, and the slopes are that share's derivatives by scores.
  template <class Real>
  struct Outcome {
    Real loss;
    Real positive_slope;
    // Of a negative whose score is `top`.
    Real top_slope;
  };

  // `top` is the greatest score, and `others` the sum of the negatives' odds against it.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Outcome<Real> outcome(int64_t query, Real positive, Real top,
                                                      Real others) const {
    const Real share = share_of<Real>(query);
    const Real behind = (top - positive) * sharpness.as<Real>();
    const Real total = std::exp(-behind) + others;
    const Real slope = share * sharpness.as<Real>() / total;
    // Written so, nothing cancels when the positive is nearly certain.
    return {share * (behind == 0 ? std::log1p(others) : behind + std::log(total)), -others * slope,
            slope};
  }
};

// The gradient of the loss: one number, or one for each query.
struct Upstream {
  const void* values = nullptr;
  int64_t stride = 0;

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real at(int64_t query) const {
    return static_cast<const Real*>(values)[query * stride];
  }
};

}  // namespace fusegrad::sampled_softmax
