// The cross-entropy of each query's first candidate against its others.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "fusegrad/context.h"
#include "ops/embedding/passes.h"

namespace fusegrad::sampled_softmax {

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

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real share_of(int64_t query) const {
    if (weights == nullptr) return 1 / static_cast<Real>(queries);
    return static_cast<const Real*>(weights)[query] / *static_cast<const Real*>(total_weight);
  }

  // `team` has `lanes`, of which this is `lane`, and combines their values with `max` and `sum`.
  // A query past the end only takes part in those.
  template <class Real, class Team>
  FUSEGRAD_INLINE void take(int64_t query, const Team& team) const {
    const bool live = query < queries;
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
};

// Does the work of `dot`, and also writes the loss's derivative by the queries.
struct Attend {
  embedding::Dot dot;
  Softmax softmax;
  float* query_slopes = nullptr;
};

namespace gpu {

void run(const Context& context, DType dtype, const Softmax& pass);

// Whether a warp can hold a row. `dot.access` must suit the query slopes too.
bool can_attend(DType dtype, const embedding::Dot& dot);
void run(const Context& context, DType dtype, const Attend& pass);

}  // namespace gpu
}  // namespace fusegrad::sampled_softmax
