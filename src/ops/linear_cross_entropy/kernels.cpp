#include "core/simd.h"
#include "ops/linear_cross_entropy/passes.h"

namespace fusegrad::cross_entropy {
namespace FUSEGRAD_ISA_NAMESPACE {

template <class To, class From>
void move_row(const Move& pass, int64_t row) {
  using Real = Wide<To>;
  To* to = static_cast<To*>(pass.to.data) + row * pass.to.stride;
  const int64_t source = pass.source_of<Real>(row);
  const int64_t moved = source < 0 ? 0 : pass.columns;
  const Pack<Real> factor = pass.factor_of<Real>(row);
  for_each_vector<Pack<Real>::kLanes>(0, moved, [&](int64_t column, int count) {
    const From* from = static_cast<const From*>(pass.from.data) + source * pass.from.stride;
    Stored<To>::narrow(Stored<From>::load(from + column, count).widen() * factor)
        .store(to + column, count);
  });
  __builtin_memset(to + moved, 0, (pass.columns + pass.padding - moved) * sizeof(To));
}

// Near zero, where the exponential's form would cancel, it is six levels of Lambert's fraction.
FUSEGRAD_INLINE Pack<float> tanh(Pack<float> x) {
  const Pack<float> square = x * x;
  const Pack<float> near = x * fma(fma(square, 21, 1260), square, 10395) /
                           fma(fma(square + 210, square, 4725), square, 10395);
  const Pack<float> far = Pack<float>(1) - Pack<float>(2) / (exp(x + x) + 1);
  return square.lanes < 1 ? near.lanes : far.lanes;
}

FUSEGRAD_INLINE Pack<double> tanh(Pack<double> x) {
  for (int i = 0; i < Pack<double>::kLanes; ++i) x.lanes[i] = __builtin_tanh(x.lanes[i]);
  return x;
}

// One row of a chunk. It stays in the cache from step to step, so each step is a loop of its own.
template <class Real>
class Row {
 public:
  Row(const Softmax& pass, int64_t row)
      : rule_(pass.rule),
        values_(static_cast<Real*>(pass.dots.data) + row * pass.dots.stride),
        target_(pass.packing.targets[pass.first + row]) {}

  // Leaves the logits, with -inf for the target's.
  Tally<Real> tally() {
    make_logits();
    Tally<Real> tally{.own = target_ < 0 ? 0 : values_[target_]};
    if (target_ >= 0) values_[target_] = -kInfinity<Real>;
    tally.top = greatest();
    tally.sum = total(
        [&](int64_t column, int count) { return exp(load(values_, column, count) - tally.top); });
    if (rule_.smoothing != 0) {
      const Real pivot = tally.pivot();
      if (target_ >= 0) values_[target_] = tally.own;
      tally.weighted = total([&](int64_t column, int count) {
        return (load(values_, column, count) - pivot) * weights(column, count);
      });
      if (target_ >= 0) values_[target_] = -kInfinity<Real>;
    }
    return tally;
  }

  void differentiate(const Tally<Real>& tally, const RowSlopes<Real>& slopes) {
    const Value each = tally.sum == 0 ? 0 : slopes.of_others / tally.sum;
    const auto cap = static_cast<Real>(rule_.cap);
    const auto through_cap = [&](auto logit) {
      return (logit / cap + 1) * (decltype(logit)(1) - logit / cap);
    };
    change([&](Value logit, int64_t column, int count) {
      Value slope = exp(logit - tally.top) * each;
      if (rule_.smoothing != 0) slope = fma(weights(column, count), slopes.of_weight, slope);
      return cap == 0 ? slope : slope * through_cap(logit);
    });
    if (target_ < 0) return;
    Real own = slopes.of_own;
    if (rule_.smoothing != 0) own += slopes.of_weight * rule_.weight_of<Real>(target_);
    values_[target_] = cap == 0 ? own : own * through_cap(tally.own);
  }

 private:
  using Value = Pack<Real>;

  static FUSEGRAD_INLINE Value load(const void* from, int64_t column, int count) {
    return Stored<Real>::load(static_cast<const Real*>(from) + column, count).widen();
  }

  [[nodiscard]] FUSEGRAD_INLINE Value weights(int64_t column, int count) const {
    return rule_.weights == nullptr ? Value(1) : load(rule_.weights, column, count);
  }

  template <class Change>
  FUSEGRAD_INLINE void change(Change changed) {
    for_each_vector<Value::kLanes>(0, rule_.classes, [&](int64_t column, int count) {
      const Value value = changed(load(values_, column, count), column, count);
      Stored<Real>::narrow(value).store(values_ + column, count);
    });
  }

  // Short runs are added in double, so that the error does not grow with the classes.
  template <class Term>
  [[nodiscard]] FUSEGRAD_INLINE Real total(Term term) const {
    constexpr int64_t kRun = int64_t{16} * Value::kLanes;
    double whole = 0;
    for (int64_t first = 0; first < rule_.classes; first += kRun) {
      Value part = 0;
      for_each_vector<Value::kLanes>(
          first, lesser(first + kRun, rule_.classes), [&](int64_t column, int count) {
            const Value value = term(column, count);
            part = part + (count == Value::kLanes ? value : value.where((1U << count) - 1));
          });
      whole += part.total();
    }
    return static_cast<Real>(whole);
  }

  void make_logits() {
    if (rule_.bias == nullptr && rule_.scale == 1 && rule_.cap == 0) return;
    const auto scale = static_cast<Real>(rule_.scale);
    const auto cap = static_cast<Real>(rule_.cap);
    change([&](Value value, int64_t column, int count) {
      if (rule_.bias != nullptr) value = value + load(rule_.bias, column, count);
      return cap == 0 ? value * scale : tanh(value * scale / cap) * cap;
    });
  }

  // It is finite unless a logit is +inf, so that -inf less it is no NaN.
  [[nodiscard]] Real greatest() const {
    const int64_t whole = rule_.classes / Value::kLanes * Value::kLanes;
    Value tops = -kLargest<Real>;
    for (int64_t column = 0; column < whole; column += Value::kLanes) {
      const Value value = load(values_, column, Value::kLanes);
      tops.lanes = value.lanes > tops.lanes ? value.lanes : tops.lanes;
    }
    Real top = -kLargest<Real>;
    for (int i = 0; i < Value::kLanes; ++i) top = greater<Real>(top, tops.lanes[i]);
    for (int64_t column = whole; column < rule_.classes; ++column) {
      top = greater(top, values_[column]);
    }
    return top;
  }

  // A copy, which no store to the row can change.
  const Rule rule_;
  Real* values_;
  int target_;
};

template <class Real>
void take_softmax(const Softmax& pass, int64_t index) {
  const Packing& packing = pass.packing;
  const int64_t place = pass.first + index;
  Row<Real> row(pass, index);
  const Tally<Real> tally = row.tally();
  pass.tallies.store(place, tally);
  if (!pass.differentiates) return;
  row.differentiate(tally, pass.rule.slopes(*packing.totals, tally, packing.sources[place],
                                            packing.targets[place]));
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void run_rows(const Move& pass, int64_t begin, int64_t end) {
  using FUSEGRAD_ISA_NAMESPACE::move_row;
  with_float_type(pass.narrower(), [&]<class T>(T /*zero*/) {
    const auto move = pass.to.dtype == pass.from.dtype ? move_row<T, T>
                      : size_of(pass.to.dtype) == 2    ? move_row<T, Wide<T>>
                                                       : move_row<Wide<T>, T>;
    for (int64_t row = begin; row < end; ++row) move(pass, row);
  });
}

template <Isa kIsa>
void run_rows(const Softmax& pass, int64_t begin, int64_t end) {
  using FUSEGRAD_ISA_NAMESPACE::take_softmax;
  const auto take = pass.dots.dtype == DType::kFloat64 ? take_softmax<double> : take_softmax<float>;
  for (int64_t row = begin; row < end; ++row) take(pass, row);
}

template void run_rows<kIsa>(const Move&, int64_t, int64_t);
template void run_rows<kIsa>(const Softmax&, int64_t, int64_t);

}  // namespace fusegrad::cross_entropy
