// The passes around the products of the loss against shared negatives.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "ops/sampled_softmax/products.h"
#include "ops/sampled_softmax/teams.h"

namespace fusegrad::sampled_softmax {

// What forward keeps of a query; zeros if its weight is 0.
template <class Real>
struct Summary {
  Real positive_slope;
  // The greatest score of a negative, or 0 if none is finite, and the slope of that negative.
  Real top;
  Real top_slope;
};

inline constexpr int64_t kSummarySize = 3;

// The inputs, where they lie.
struct Operands {
  embedding::Rows queries;
  embedding::Rows table;
  embedding::Rows positive_rows;
  bool has_positive_rows = false;
  embedding::Ids negatives;
  int64_t width = 0;
  Scaling scaling;

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE const T* positive_row(int64_t query, int64_t id) const {
    return has_positive_rows ? positive_rows.at<T>(query) : table.at<T>(checked(id));
  }

  [[nodiscard]] FUSEGRAD_INLINE int64_t checked(int64_t id) const {
    return negatives.allows(id) ? id : 0;
  }
};

struct SharedPass {
  Operands in;
  Product product;
  // One for each query.
  void* summaries = nullptr;
  Upstream d_loss;
  // If set, a float. The slopes are stored in multiples of it, which suit float16's range.
  const float* unit = nullptr;

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Summary<Real>& summary(int64_t query) const {
    return static_cast<Summary<Real>*>(summaries)[query];
  }

  [[nodiscard]] FUSEGRAD_INLINE float unit_of_slopes() const { return unit != nullptr ? *unit : 1; }

  // Writes `row` times a power of two as row `index` of a factor; zeros if it is null.
  template <class T, class Team>
  FUSEGRAD_INLINE void pack(const T* row, Wide<T> power, void* rows, int64_t index,
                            const Team& team) const {
    if constexpr (Team::kIsGpu && sizeof(T) == 4) {
      if (product.dtype == DType::kFloat16) return pack_as<Float16>(row, power, rows, index, team);
      if (product.dtype == DType::kBFloat16)
        return pack_as<BFloat16>(row, power, rows, index, team);
    }
    pack_as<std::conditional_t<Team::kIsGpu, T, Wide<T>>>(row, power, rows, index, team);
  }

  template <class Packed, class T, class Team>
  FUSEGRAD_INLINE void pack_as(const T* row, Wide<T> power, void* rows, int64_t index,
                               const Team& team) const {
    Packed* out = static_cast<Packed*>(rows) + index * product.width;
    const int64_t width = row != nullptr ? in.width : 0;
    const auto load = [&](int64_t at) { return widen(row[at]) * power; };
    for_each_column(team, width, load, [&](int64_t at, Wide<T> value) {
      out[at] = narrow<Packed>(sizeof(T) == 4 && product.is_tf32 ? rounded_to_tf32(value) : value);
    });
    for (int64_t at = width + team.lane; at < product.width; at += team.lanes) out[at] = Packed{};
  }

  // Of one element of the product's result, over the splits.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real total(int64_t row, int64_t column) const {
    const Real* sums = static_cast<const Real*>(product.sums) + row * product.width + column;
    if (product.splits == 1) return *sums;
    double sum = 0;
    for (int64_t i = 0; i < product.splits; ++i) sum += sums[i * product.rows() * product.width];
    return static_cast<Real>(sum);
  }
};

// To normalise a row would round it. So it gets the power of two in its scale, and its scores the
// rest, which then also suits 16-bit slopes.
struct PackNegatives : ReadsRows, SharedPass {
  template <class T, class Team>
  FUSEGRAD_INLINE bool take(int64_t column, const Team& team) const {
    using Real = Wide<T>;
    const bool exists = column < product.negatives;
    const int64_t id = exists ? in.negatives[column] : 0;
    const T* row = exists ? in.table.at<T>(in.checked(id)) : nullptr;
    double scale = 1;
    if (in.scaling.normalizes) {
      scale = in.scaling.scaled(Scaling::products(row, row, exists ? in.width : 0, team)).scale;
    }
    if (column >= product.columns) return true;
    constexpr uint64_t kExponent = uint64_t{0x7FF} << 52;
    const auto in_range =
        lesser<double>(greater<double>(scale, 4 / kLargest<Real>), kLargest<Real>);
    const auto power = bit_cast<double>(bit_cast<uint64_t>(in_range) & kExponent);
    pack(row, static_cast<Real>(power), product.negative_rows, column, team);
    if (team.lane == 0) {
      static_cast<Negative<Real>*>(product.negative_facts)[column] = {
          id, exists ? static_cast<Real>(scale / power) : 0,
          exists ? product.rule.shift_of<Real>(id) : 0};
    }
    return !exists || in.negatives.allows(id);
  }
};

// `d_loss` is set in backward only.
struct PackQueries : ReadsRows, SharedPass {
  template <class T, class Team>
  FUSEGRAD_INLINE bool take(int64_t slot, const Team& team) const {
    using Real = Wide<T>;
    if (slot >= product.chunk.live()) return true;
    const int64_t query = product.chunk.query(slot);
    pack(in.queries.at<T>(query), 1, product.query_rows, slot, team);
    if (team.lane != 0) return true;
    Query<Real> facts{product.rule.positives[query], 0, 0};
    if (d_loss.values != nullptr) {
      facts.top = summary<Real>(query).top;
      facts.factor = d_loss.at<Real>(query) * summary<Real>(query).top_slope / unit_of_slopes();
    }
    static_cast<Query<Real>*>(product.query_facts)[slot] = facts;
    return !product.rule.checks_positives || in.negatives.allows(facts.positive);
  }
};

// Joins a query's parts and its positive's score into its loss and its summary.
struct Conclude : ReadsRows, SharedPass {
  void* losses = nullptr;

  template <class T, class Team>
  FUSEGRAD_INLINE bool take(int64_t slot, const Team& team) const {
    using Real = Wide<T>;
    const Rule& rule = product.rule;
    const bool live = slot < product.chunk.live();
    const int64_t query = product.chunk.query(slot < product.chunk.size ? slot : 0);
    const int64_t id = live ? rule.positives[query] : 0;
    const auto products = Scaling::products(in.positive_row<T>(query, id), in.queries.at<T>(query),
                                            live ? in.width : 0, team);
    const auto* parts =
        static_cast<Part<Real>*>(product.parts) + (live ? slot : 0) * product.parts_each;
    const int64_t count = live ? product.parts_each : 0;
    const Real sharpness = rule.sharpness.as<Real>();
    Real top = kNoScore<Real>;
    for (int64_t i = team.lane; i < count; i += team.lanes) top = greater(top, parts[i].top);
    top = team.max(top);
    double odds = 0;
    for (int64_t i = team.lane; i < count; i += team.lanes) {
      odds += parts[i].odds * std::exp((parts[i].top - base_of(top)) * sharpness);
    }
    odds = team.sum(odds);
    if (team.lane != 0 || slot >= product.chunk.size) return true;

    Rule::Outcome<Real> outcome{rule.share_of<Real>(query), 0, 0};
    if (live) {
      const Real own = static_cast<Real>(in.scaling.scaled(products).dot) - rule.shift_of<Real>(id);
      const Real lift = std::exp((top - greater(top, own)) * sharpness);
      outcome = rule.outcome(query, own, greater(top, own), static_cast<Real>(odds * lift));
      outcome.top_slope *= lift;
    }
    static_cast<Real*>(losses)[query] = outcome.loss;
    summary<Real>(query) = {outcome.positive_slope, base_of(top), outcome.top_slope};
    return true;
  }
};

// What is summed into the table's gradient: rows of the accumulation type, and int64 ids.
struct TableTerms {
  void* rows = nullptr;
  int64_t* ids = nullptr;
};

// Adds the positive's term to a query's gradient, and lists the positive's own. Either may be null.
struct FinishQueries : ReadsRows, SharedPass {
  void* d_queries = nullptr;
  TableTerms terms;

  template <class T, class Team>
  FUSEGRAD_INLINE bool take(int64_t slot, const Team& team) const {
    using Real = Wide<T>;
    const bool live = slot < product.chunk.live();
    const int64_t query = product.chunk.query(slot < product.chunk.size ? slot : 0);
    const int64_t id = live ? product.rule.positives[query] : 0;
    const T* row = in.positive_row<T>(query, id);
    Real scale = 1;
    if (in.scaling.normalizes && d_queries != nullptr) {
      const auto products = Scaling::products(row, row, live ? in.width : 0, team);
      scale = static_cast<Real>(in.scaling.scaled(products).scale);
    }
    if (slot >= product.chunk.size) return true;
    const Real slope = live ? d_loss.at<Real>(query) * summary<Real>(query).positive_slope : 0;
    if (d_queries != nullptr) {
      const Real unit = unit_of_slopes();
      const auto load = [&](int64_t at) -> Real {
        return live ? total<Real>(slot, at) * unit + slope * (scale * widen(row[at])) : 0;
      };
      T* out = static_cast<T*>(d_queries) + query * in.width;
      for_each_column(team, in.width, load,
                      [&](int64_t at, Real sum) { out[at] = narrow<T>(sum); });
    }
    if (terms.ids == nullptr) return true;
    if (team.lane == 0) terms.ids[query] = live ? in.checked(id) : embedding::kGap;
    Real* out = static_cast<Real*>(terms.rows) + query * in.width;
    const auto load = [&](int64_t at) { return widen(in.queries.at<T>(query)[at]); };
    for_each_column(team, live ? in.width : 0, load,
                    [&](int64_t at, Real value) { out[at] = slope * value; });
    return true;
  }
};

// Lists the gradients of the negatives' rows, as they are once normalised.
struct FinishNegatives : ReadsSums, SharedPass {
  TableTerms terms;

  template <class Real, class Team>
  FUSEGRAD_INLINE bool take(int64_t column, const Team& team) const {
    if (column >= product.negatives) return true;
    const auto& facts = static_cast<const Negative<Real>*>(product.negative_facts)[column];
    const Real factor = unit_of_slopes() / facts.scale;
    Real* out = static_cast<Real*>(terms.rows) + column * in.width;
    for (int64_t at = team.lane; at < in.width; at += team.lanes) {
      out[at] = total<Real>(column, at) * factor;
    }
    if (team.lane == 0) terms.ids[column] = in.checked(facts.id);
    return true;
  }
};

namespace gpu {

// Fills a `Chunk`'s `order`, and `counted` after it.
void deal_queries(const Context& context, DType wide, const Rule& rule, int64_t* order);

// Writes the `unit` that puts the steepest slope of any query near float16's largest value.
void choose_unit(const Context& context, const SharedPass& pass, float* unit);

}  // namespace gpu
}  // namespace fusegrad::sampled_softmax
