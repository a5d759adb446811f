// The cross-entropy of each query's first candidate against its others.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "fusegrad/context.h"
#include "ops/sampled_softmax/rule.h"
#include "ops/sampled_softmax/teams.h"

namespace fusegrad::sampled_softmax {

// Lists each query's positive and then its negatives. A query of weight 0 gets gaps instead, which
// keep every later pass from reading it, its ids or their rows.
struct ListCandidates : ReadsSums {
  Rule rule;
  embedding::Ids negatives;
  int64_t group = 0;
  bool has_own_rows = false;
  // Of the ids' dtype.
  void* candidates = nullptr;

  // An id that is not in the table becomes 0.
  template <class Real, class Team>
  FUSEGRAD_INLINE bool take(int64_t query, const Team& team) const {
    if (query >= rule.positives.count) return true;
    const bool is_ignored = rule.ignores<Real>(query);
    bool all_allowed = true;
    const auto load = [&](int64_t i) {
      if (is_ignored) return embedding::kGap;
      return i == 0 ? rule.positives[query] : negatives[query * (group - 1) + i - 1];
    };
    for_each_column(team, group, load, [&](int64_t i, int64_t id) {
      if (!is_ignored) {
        const bool is_allowed = negatives.allows(id);
        all_allowed &= is_allowed || (i == 0 && !rule.checks_positives);
        id = i == 0 && has_own_rows ? embedding::kOwnRow : is_allowed ? id : 0;
      }
      if (negatives.is_int64) {
        static_cast<int64_t*>(candidates)[query * group + i] = id;
      } else {
        static_cast<int32_t*>(candidates)[query * group + i] = static_cast<int32_t>(id);
      }
    });
    return all_allowed;
  }
};

// All numbers are of the accumulation type.
struct Softmax : ReadsSums {
  Rule rule;
  // [queries, group]
  embedding::Ids candidates;
  int64_t group = 0;
  // As in `SampledSoftmax`; or null.
  const uint8_t* hits = nullptr;
  const void* candidate_log_q = nullptr;
  // Whether there is neither of those, nor a `log_q`.
  bool is_plain = true;
  // Holds the dot products at first, and at last the loss's derivatives by them.
  void* slopes = nullptr;
  // Each query's share of the loss.
  void* losses = nullptr;
  // The dot products' scales, if they have any, which it clears where the candidates are gaps.
  void* scales = nullptr;

  template <class Real>
  struct Correction {
    Real shift;
    bool is_hit;
  };

  // For the query's candidate number `index`, whose id is `id` unless it is the positive.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Correction<Real> correction(int64_t query, int64_t index,
                                                            int64_t id, int64_t positive) const {
    const bool may_hit = rule.removes_hits && index > 0;
    if (is_plain) return {0, may_hit && id == positive};
    const int64_t position = query * group + index;
    Real shift = rule.shift_of<Real>(index == 0 ? positive : id);
    if (candidate_log_q != nullptr) {
      shift += static_cast<const Real*>(candidate_log_q)[position] * rule.temperature.as<Real>();
    }
    return {shift, may_hit && (hits != nullptr ? hits[position - query - 1] != 0 : id == positive)};
  }

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real score(Real dot, Correction<Real> correction) const {
    return correction.is_hit ? rule.hit_score.as<Real>() : dot - correction.shift;
  }

  template <class Real, class Team>
  FUSEGRAD_INLINE bool take(int64_t query, const Team& team) const {
    const bool exists = query < rule.positives.count;
    const bool is_ignored = exists && candidates[query * group] == embedding::kGap;
    if (is_ignored) clear<Real>(query, team);
    const bool live = exists && !is_ignored;
    const int64_t first = live ? query * group : 0;
    Real* dots = static_cast<Real*>(slopes) + first;
    const int64_t positive = live ? rule.positives[query] : 0;
    const Real own = live ? score(dots[0], correction<Real>(query, 0, 0, positive)) : 0;
    const int64_t end = live ? group : 0;
    const auto for_each_negative = [&](auto visit) {
      for (int64_t i = 1 + team.lane; i < end; i += team.lanes) {
        const auto corrected = correction<Real>(query, i, candidates[first + i], positive);
        visit(i, score(dots[i], corrected), corrected.is_hit);
      }
    };

    Real top = own;
    for_each_negative([&](int64_t, Real value, bool) { top = greater(top, value); });
    top = team.max(top);
    double negatives = 0;
    double excess = 0;
    for_each_negative([&](int64_t i, Real value, bool is_hit) {
      const Real odds = std::exp((value - top) * rule.sharpness.as<Real>());
      dots[i] = is_hit ? 0 : odds;
      const double term = odds - excess;
      const double sum = negatives + term;
      // Doubles have no wider type to be summed in, so each rounding is carried to the next term.
      if constexpr (std::is_same_v<Real, double>) excess = (sum - negatives) - term;
      negatives = sum;
    });
    const auto others = static_cast<Real>(team.sum(negatives));
    if (!live) return true;

    const auto outcome = rule.outcome(query, own, top, others);
    for (int64_t i = 1 + team.lane; i < end; i += team.lanes) dots[i] *= outcome.top_slope;
    if (team.lane == 0) {
      dots[0] = outcome.positive_slope;
      static_cast<Real*>(losses)[query] = outcome.loss;
    }
    return true;
  }

  template <class Real, class Team>
  FUSEGRAD_INLINE void clear(int64_t query, const Team& team) const {
    for (int64_t i = query * group + team.lane; i < (query + 1) * group; i += team.lanes) {
      static_cast<Real*>(slopes)[i] = 0;
      if (scales != nullptr) static_cast<Real*>(scales)[i] = 0;
    }
    // Like any mean of nothing, the loss is NaN if all the weights are 0.
    if (team.lane == 0) static_cast<Real*>(losses)[query] = rule.share_of<Real>(query);
  }
};

// Does the work of `dot`, and also writes the loss's derivative by the queries.
struct Attend {
  embedding::Dot dot;
  Softmax softmax;
  float* query_slopes = nullptr;
};

// The gradient of the positive rows. A query whose slope is 0 is not read.
struct RowsGradient : ReadsRows {
  embedding::Rows queries;
  embedding::Rows rows;
  int64_t count = 0;
  int64_t width = 0;
  Scaling scaling;
  Upstream d_loss;
  // [count, slopes_each], with the positive's first.
  const void* slopes = nullptr;
  int64_t slopes_each = 0;
  void* d_rows = nullptr;

  template <class T, class Team>
  FUSEGRAD_INLINE bool take(int64_t index, const Team& team) const {
    using Real = Wide<T>;
    const Real slope = index < count ? static_cast<const Real*>(slopes)[index * slopes_each] : 0;
    const T* row = rows.at<T>(index < count ? index : 0);
    const T* query = queries.at<T>(index < count ? index : 0);
    embedding::Unnormalize::Projection<double> projection{0, 1};
    if (scaling.normalizes) {
      const auto products = Scaling::products(row, query, slope == 0 ? 0 : width, team);
      projection = embedding::Unnormalize{.eps = scaling.eps}.projection(products);
    }
    if (index >= count) return true;
    T* out = static_cast<T*>(d_rows) + index * width;
    if (slope == 0) {
      for (int64_t at = team.lane; at < width; at += team.lanes) out[at] = T{};
      return true;
    }
    const auto along = static_cast<Real>(projection.along);
    const auto scale = static_cast<Real>(projection.scale);
    const Real factor = d_loss.at<Real>(index) * slope;
    const auto load = [&](int64_t at) {
      return widen(query[at]) - (scaling.normalizes ? along * widen(row[at]) : 0);
    };
    for_each_column(team, width, load,
                    [&](int64_t at, Real across) { out[at] = narrow<T>(across * factor * scale); });
    return true;
  }
};

namespace gpu {

// Whether a warp can hold a row. `dot.access` must suit the query slopes too.
bool can_attend(DType dtype, const embedding::Dot& dot);
void run(const Context& context, DType dtype, const Attend& pass);

}  // namespace gpu
}  // namespace fusegrad::sampled_softmax
