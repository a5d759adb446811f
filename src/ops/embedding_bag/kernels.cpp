// The bags' SIMD loops.
#include "core/simd.h"
#include "ops/embedding_bag/passes.h"

namespace fusegrad::bags::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

// Terms that are summed apart first, so that equal ones do not round alike all along a task.
constexpr int kBatch = 16;
// Rows come in no order that the hardware could foresee, so these many are asked for ahead.
constexpr int kRowsAhead = 16;
constexpr int kLineBytes = 64;

template <class T>
FUSEGRAD_INLINE Pack<Wide<T>> load(const T* from, int count) {
  return Stored<T>::load(from, count).widen();
}

// Of a later row, which may be another bag's. An id that is left over may be anything.
template <class T>
FUSEGRAD_INLINE void prefetch_ahead(const Ids& ids, Rows table, int64_t position, int64_t column,
                                    int64_t columns) {
  const int64_t id = ids[lesser(position + kRowsAhead, ids.count - 1)];
  const auto* from = reinterpret_cast<const char*>(table.at<T>(ids.allows(id) ? id : 0) + column);
  for (int64_t i = 0; i < columns * int64_t{sizeof(T)}; i += kLineBytes) {
    __builtin_prefetch(from + i);
  }
}

template <class T>
class Pooler {
 public:
  using Real = Wide<T>;
  static constexpr int kLanes = Stored<T>::kLanes;

  FUSEGRAD_INLINE Pooler(const Pool& pass, const Task& task) : pass_(pass), task_(task) {
    if (pass.padding_idx == kNoPadding && !pass.ids.has_gaps) {
      if (task.span.size() > 0) tally_ = {task.span.size(), task.span.begin};
      return;
    }
    for (int64_t position = task.span.end - 1; position >= task.span.begin; --position) {
      if (!is_member(pass.ids, pass.ids[position], pass.padding_idx)) continue;
      tally_ = {tally_.count + 1, position};
    }
  }

  void run() const {
    pass_.record<Real>(task_, tally_);
    const int64_t width = pass_.width;
    int64_t column = 0;
    if (pass_.mode == BagMode::kMax) {
      for (; column + 4 * kLanes <= width; column += 4 * kLanes) take_maxima<4>(column, kLanes);
      for (; column < width; column += kLanes) take_maxima<1>(column, lanes_from(column));
      return;
    }
    for (; column + 8 * kLanes <= width; column += 8 * kLanes) take_sums<8>(column, kLanes);
    for (; column + 4 * kLanes <= width; column += 4 * kLanes) take_sums<4>(column, kLanes);
    for (; column + 2 * kLanes <= width; column += 2 * kLanes) take_sums<2>(column, kLanes);
    for (; column < width; column += kLanes) take_sums<1>(column, lanes_from(column));
  }

 private:
  [[nodiscard]] FUSEGRAD_INLINE int lanes_from(int64_t column) const {
    return static_cast<int>(lesser<int64_t>(kLanes, pass_.width - column));
  }

  // Null unless the id is a member.
  [[nodiscard]] FUSEGRAD_INLINE const T* row_at(int64_t position, int64_t column,
                                                int columns) const {
    prefetch_ahead<T>(pass_.ids, pass_.table, position, column, columns);
    const int64_t id = pass_.ids[position];
    return is_member(pass_.ids, id, pass_.padding_idx) ? pass_.table.at<T>(id) + column : nullptr;
  }

  template <int kVectors>
  FUSEGRAD_INLINE void take_sums(int64_t column, int count) const {
    Pack<Real> sums[kVectors];
    for (int64_t position = task_.span.begin; position < task_.span.end;) {
      Pack<Real> batch[kVectors];
      for (const int64_t end = lesser(position + kBatch, task_.span.end); position < end;
           ++position) {
        const T* row = row_at(position, column, kVectors * kLanes);
        if (row == nullptr) continue;
        const Factors& weights = pass_.weights;
        const Pack<Real> factor =
            weights.values != nullptr ? load_as<Real>(weights.dtype, weights.values, position) : 1;
#pragma GCC unroll 8
        for (int i = 0; i < kVectors; ++i) {
          batch[i] = fma(load(row + i * kLanes, count), factor, batch[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[i] = sums[i] + batch[i];
    }
    const Real divisor = pass_.divisor<Real>(task_, tally_);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      store(divisor == 1 ? sums[i] : sums[i] / divisor, column + i * kLanes, count);
    }
  }

  FUSEGRAD_INLINE void store(Pack<Real> values, int64_t column, int count) const {
    if (task_.slot != kNone) {
      Real* row = static_cast<Real*>(pass_.slots.values) + task_.slot * pass_.slots.width;
      return Stored<Real>::narrow(values).store(row + column, count);
    }
    const int64_t at = task_.bag * pass_.width + column;
    if (pass_.pooled_dtype == pass_.dtype) {
      return Stored<T>::narrow(values).store(static_cast<T*>(pass_.pooled) + at, count);
    }
    Stored<Real>::narrow(values).store(static_cast<Real*>(pass_.pooled) + at, count);
  }

  template <int kVectors>
  FUSEGRAD_INLINE void take_maxima(int64_t column, int count) const {
    using Integer = typename Pack<Real>::Integer;
    Vector<Real> best[kVectors];
    Vector<Integer> places[kVectors]{};
    for (Vector<Real>& each : best) each = Pack<Real>(kLowest<Real>).lanes;
    for (Integer place = 0; place < task_.span.size(); ++place) {
      const T* row = row_at(task_.span.begin + place, column, kVectors * kLanes);
      if (row == nullptr) continue;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        const Vector<Real> values = load(row + i * kLanes, count).lanes;
        places[i] = values > best[i] ? Vector<Integer>{} + place : places[i];
        best[i] = values > best[i] ? values : best[i];
      }
    }
    for (int i = 0; i < kVectors; ++i) {
      for (int lane = 0; lane < count; ++lane) {
        pass_.record_maximum<Real>(task_, tally_, column + i * kLanes + lane, best[i][lane],
                                   task_.span.begin + places[i][lane]);
      }
    }
  }

  const Pool& pass_;
  Task task_;
  Tally tally_;
};

template <class T>
void take_dots(const Dots& pass, Span positions) {
  constexpr int kLanes = Stored<T>::kLanes;
  // Short sums are accurate.
  constexpr int64_t kStretch = 8 * kLanes;
  for_each_member(pass.bags, positions, [&](int64_t position, int64_t bag) {
    Pack<Wide<T>> dot;
    if (bag < pass.bags.count && is_member(pass.ids, pass.ids[position], pass.padding_idx)) {
      prefetch_ahead<T>(pass.ids, pass.table, position, 0, lesser(pass.width, 2 * kStretch));
      const T* row = pass.table.at<T>(pass.ids[position]);
      const T* incoming = pass.d_out.at<T>(bag);
      for (int64_t begin = 0; begin < pass.width; begin += kStretch) {
        Pack<Wide<T>> stretch;
        for_each_vector<kLanes>(
            begin, lesser(begin + kStretch, pass.width), [&](int64_t at, int count) {
              stretch = fma(load(row + at, count), load(incoming + at, count), stretch);
            });
        dot = dot + stretch;
      }
    }
    store_as(pass.dots_dtype, pass.dots, position, dot.total());
  });
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <>
void pool_bags<kIsa>(const Pool& pass, Span bags) {
  with_float_type(pass.dtype, [&](auto zero) {
    for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
      const Task task{bag, pass.bags.at(bag)};
      if (pass.slots.is_long(task.span)) continue;
      FUSEGRAD_ISA_NAMESPACE::Pooler<decltype(zero)>(pass, task).run();
    }
  });
}

template <>
void pool_pieces<kIsa>(const Pool& pass, Span slots) {
  with_float_type(pass.dtype, [&](auto zero) {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const Task task = pass.piece(slot);
      pass.slots.bags[slot] = task.bag;
      if (task.bag != kNone) FUSEGRAD_ISA_NAMESPACE::Pooler<decltype(zero)>(pass, task).run();
    }
  });
}

template <>
void take_dots<kIsa>(const Dots& pass, Span positions) {
  with_float_type(pass.dtype, [&](auto zero) {
    FUSEGRAD_ISA_NAMESPACE::take_dots<decltype(zero)>(pass, positions);
  });
}

}  // namespace fusegrad::bags::cpu
