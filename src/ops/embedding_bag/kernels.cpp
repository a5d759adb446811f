// The bags' SIMD loops.
#include "core/simd.h"
#include "ops/embedding_bag/passes.h"

namespace fusegrad::bags::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

// Terms that are summed apart first, so that equal ones do not round alike all along a task.
constexpr int kBatch = 16;
constexpr int kLineBytes = 64;

// Rows come in no order that the hardware could foresee, so about 16 KiB are asked for ahead.
FUSEGRAD_INLINE int64_t rows_ahead(int64_t row_bytes) {
  return row_bytes <= 256 ? 64 : row_bytes <= 512 ? 32 : 16;
}

template <class T>
FUSEGRAD_INLINE Pack<Wide<T>> load(const T* from, int count) {
  return Stored<T>::load(from, count).widen();
}

// Some columns of the rows that checked ids name. It is small enough to stay in registers.
template <class T, class Id>
class Strip {
 public:
  // From `column` on, for the positions before `end` of a `Pool` or of `Dots`.
  template <class Pass>
  FUSEGRAD_INLINE Strip(const Pass& pass, int64_t column, int64_t end)
      : ids_(static_cast<const Id*>(pass.ids.data)),
        later_ids_(ids_ +
                   lesser(rows_ahead(pass.width * int64_t{sizeof(T)}), pass.ids.count - end)),
        padding_idx_(pass.padding_idx),
        rows_{pass.table.template at<T>(0) + column, pass.table.stride_bytes} {}

  // Asks for a later row, whose id may be left over, and so anything.
  FUSEGRAD_INLINE void prefetch(int64_t position, int64_t columns) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(rows_.data) +
                              static_cast<uintptr_t>(later_ids_[position]) * rows_.stride_bytes;
#pragma GCC unroll 8
    for (int64_t i = 0; i < columns * int64_t{sizeof(T)}; i += kLineBytes) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave its array.
      __builtin_prefetch(reinterpret_cast<const void*>(address + i));
    }
  }

  // Whether it is padding or a gap.
  [[nodiscard]] FUSEGRAD_INLINE bool skips(int64_t position) const {
    return ids_[position] < 0 || ids_[position] == padding_idx_;
  }

  [[nodiscard]] FUSEGRAD_INLINE const T* row(int64_t position) const {
    return rows_.at<T>(ids_[position]);
  }

 private:
  const Id* ids_;
  const Id* later_ids_;
  int64_t padding_idx_;
  Rows rows_;
};

// Calls `visit` with a zero of the table's type, and one of the ids'.
template <class Pass, class Visit>
FUSEGRAD_INLINE void with_types(const Pass& pass, Visit visit) {
  with_float_type(pass.dtype, [&](auto zero) {
    pass.ids.is_int64 ? visit(zero, int64_t{0}) : visit(zero, int32_t{0});
  });
}

template <class T, class Id>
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

  template <int kVectors>
  FUSEGRAD_INLINE void take_sums(int64_t column, int count) const {
    // With narrow rows, each test of an id shows in the time.
    if (pass_.weights.values == nullptr && tally_.count == task_.span.size()) {
      return take_sums<kVectors, true>(column, count);
    }
    take_sums<kVectors, false>(column, count);
  }

  template <int kVectors, bool kIsPlain>
  FUSEGRAD_INLINE void take_sums(int64_t column, int count) const {
    const Span span = task_.span;
    const Strip<T, Id> strip(pass_, column, span.end);
    const Factors weights = kIsPlain ? Factors{} : pass_.weights;
    Pack<Real> sums[kVectors];
    for (int64_t position = span.begin; position < span.end;) {
      Pack<Real> batch[kVectors];
      for (const int64_t end = lesser(position + kBatch, span.end); position < end; ++position) {
        strip.prefetch(position, kVectors * kLanes);
        if (!kIsPlain && strip.skips(position)) continue;
        const T* row = strip.row(position);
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
    const Strip<T, Id> strip(pass_, column, task_.span.end);
    Vector<Real> best[kVectors];
    Vector<Integer> places[kVectors]{};
    for (Vector<Real>& each : best) each = Pack<Real>(kLowest<Real>).lanes;
    for (Integer place = 0; place < task_.span.size(); ++place) {
      const int64_t position = task_.span.begin + place;
      strip.prefetch(position, kVectors * kLanes);
      if (strip.skips(position)) continue;
      const T* row = strip.row(position);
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

template <class T, class Id>
void take_dots(const Dots& pass, Span positions) {
  constexpr int kLanes = Stored<T>::kLanes;
  // Short sums are accurate.
  constexpr int64_t kStretch = 8 * kLanes;
  const Strip<T, Id> strip(pass, 0, positions.end);
  for_each_member(pass.bags, positions, [&](int64_t position, int64_t bag) {
    Pack<Wide<T>> dot;
    strip.prefetch(position, lesser(pass.width, 2 * kStretch));
    if (bag < pass.bags.count && !strip.skips(position)) {
      const T* row = strip.row(position);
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
  FUSEGRAD_ISA_NAMESPACE::with_types(pass, [&](auto zero, auto id) {
    for (int64_t bag = bags.begin; bag < bags.end; ++bag) {
      const Task task{bag, pass.bags.at(bag)};
      if (pass.slots.is_long(task.span)) continue;
      FUSEGRAD_ISA_NAMESPACE::Pooler<decltype(zero), decltype(id)>(pass, task).run();
    }
  });
}

template <>
void pool_pieces<kIsa>(const Pool& pass, Span slots) {
  FUSEGRAD_ISA_NAMESPACE::with_types(pass, [&](auto zero, auto id) {
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const Task task = pass.piece(slot);
      pass.slots.bags[slot] = task.bag;
      if (task.bag != kNone)
        FUSEGRAD_ISA_NAMESPACE::Pooler<decltype(zero), decltype(id)>(pass, task).run();
    }
  });
}

template <>
void take_dots<kIsa>(const Dots& pass, Span positions) {
  FUSEGRAD_ISA_NAMESPACE::with_types(pass, [&](auto zero, auto id) {
    FUSEGRAD_ISA_NAMESPACE::take_dots<decltype(zero), decltype(id)>(pass, positions);
  });
}

}  // namespace fusegrad::bags::cpu
