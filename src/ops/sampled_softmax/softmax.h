// The cross-entropy of each query's first candidate against its others.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "fusegrad/context.h"
#include "ops/embedding/passes.h"

namespace fusegrad::sampled_softmax {

// Lists each query's positive and then its negatives. A query of weight 0 gets gaps instead, which
// keep every later pass from reading it, its ids or their rows.
struct ListCandidates {
  embedding::Ids positives;
  embedding::Ids negatives;
  int64_t group = 0;
  // Of the accumulation type; or null.
  const void* weights = nullptr;
  // Of the ids' dtype.
  void* candidates = nullptr;

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE bool ignores(int64_t query) const {
    return weights != nullptr && static_cast<const Real*>(weights)[query] == 0;
  }

  // Returns whether the ids are in the table. One that is not becomes 0.
  template <class Real, class Team>
  FUSEGRAD_INLINE bool take(int64_t query, const Team& team) const {
    if (query >= positives.count) return true;
    const bool is_ignored = ignores<Real>(query);
    bool all_allowed = true;
    for (int64_t i = team.lane; i < group; i += team.lanes) {
      int64_t id = i == 0 ? positives[query] : negatives[query * (group - 1) + i - 1];
      all_allowed &= positives.allows(id);
      id = is_ignored ? embedding::kGap : positives.allows(id) ? id : 0;
      if (positives.is_int64) {
        static_cast<int64_t*>(candidates)[query * group + i] = id;
      } else {
        static_cast<int32_t*>(candidates)[query * group + i] = static_cast<int32_t>(id);
      }
    }
    return all_allowed || is_ignored;
  }
};

// All numbers are of the accumulation type.
struct Softmax {
  // [queries, group]
  embedding::Ids candidates;
  int64_t queries = 0;
  int64_t group = 0;
  double inverse_temperature = 1;
  // The weights of the mean and their sum, or neither.
  const void* weights = nullptr;
  const void* total_weight = nullptr;
  // Holds the dot products at first, and at last the loss's derivatives by them.
  void* slopes = nullptr;
  // Each query's share of the loss.
  void* losses = nullptr;
  // The dot products' scales, if they have any, which it clears where the candidates are gaps.
  void* scales = nullptr;

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real share_of(int64_t query) const {
    if (weights == nullptr) return 1 / static_cast<Real>(queries);
    return static_cast<const Real*>(weights)[query] / *static_cast<const Real*>(total_weight);
  }

  // `team` has `lanes`, of which this is `lane`, and combines their values with `max` and `sum`.
  // A query past the end, or one with gaps, only takes part in those.
  template <class Real, class Team>
  FUSEGRAD_INLINE void take(int64_t query, const Team& team) const {
    const bool is_ignored = query < queries && candidates[query * group] == embedding::kGap;
    if (is_ignored) clear<Real>(query, team);
    const bool live = query < queries && !is_ignored;
    const int64_t first = live ? query * group : 0;
    const int64_t end = live ? first + group : 0;
    auto* dots = static_cast<Real*>(slopes);
    const int64_t positive = live ? candidates[first] : 0;
    const Real positive_dot = live ? dots[first] : 0;
    const auto for_each_negative = [&](auto visit) {
      for (int64_t i = first + 1 + team.lane; i < end; i += team.lanes) visit(i, dots[i]);
    };

    Real top = positive_dot;
    for_each_negative([&](int64_t i, Real dot) {
      if (candidates[i] != positive) top = greater(top, dot);
    });
    top = team.max(top);
    const auto scale = static_cast<Real>(inverse_temperature);
    double negatives = 0;
    double excess = 0;
    for_each_negative([&](int64_t i, Real dot) {
      dots[i] = candidates[i] == positive ? 0 : std::exp((dot - top) * scale);
      const double term = dots[i] - excess;
      const double sum = negatives + term;
      // Doubles have no wider type to be summed in, so each rounding is carried to the next term.
      if constexpr (std::is_same_v<Real, double>) excess = (sum - negatives) - term;
      negatives = sum;
    });
    const auto others = static_cast<Real>(team.sum(negatives));
    if (!live) return;

    const Real share = share_of<Real>(query);
    const Real behind = (top - positive_dot) * scale;
    const Real total = std::exp(-behind) + others;
    const Real slope = share * scale / total;
    for_each_negative([&](int64_t i, Real odds) { dots[i] = odds * slope; });
    if (team.lane != 0) return;
    // Written so, neither cancels when the positive is nearly certain.
    dots[first] = -others * slope;
    static_cast<Real*>(losses)[query] =
        share * (behind == 0 ? std::log1p(others) : behind + std::log(total));
  }

  template <class Real, class Team>
  FUSEGRAD_INLINE void clear(int64_t query, const Team& team) const {
    for (int64_t i = query * group + team.lane; i < (query + 1) * group; i += team.lanes) {
      static_cast<Real*>(slopes)[i] = 0;
      if (scales != nullptr) static_cast<Real*>(scales)[i] = 0;
    }
    // Like any mean of nothing, the loss is NaN if all the weights are 0.
    if (team.lane == 0) static_cast<Real*>(losses)[query] = share_of<Real>(query);
  }
};

// Does the work of `dot`, and also writes the loss's derivative by the queries.
struct Attend {
  embedding::Dot dot;
  Softmax softmax;
  float* query_slopes = nullptr;
};

namespace gpu {

void run(const Context& context, DType dtype, const ListCandidates& pass);
void run(const Context& context, DType dtype, const Softmax& pass);

// Whether a warp can hold a row. `dot.access` must suit the query slopes too.
bool can_attend(DType dtype, const embedding::Dot& dot);
void run(const Context& context, DType dtype, const Attend& pass);

}  // namespace gpu
}  // namespace fusegrad::sampled_softmax
