// Pooling bags of any lengths, with no task longer than two strides of ids.
//
// Every multiple of the stride among the positions has a slot. A bag with at most one of them is a
// task by itself, and goes straight to its result. A longer one is cut there into pieces, whose
// results wait in their slots for a second pass.
#pragma once

#include <cstdint>
#include <limits>

#include "fusegrad/embedding_bag.h"
#include "ops/embedding/operands.h"
#include "ops/embedding_bag/bags.h"

namespace fusegrad::bags {

using embedding::Factors;
using embedding::Ids;
using embedding::Rows;

// For a bag, a slot or a position. It comes after every real one.
inline constexpr int64_t kNone = std::numeric_limits<int64_t>::max();

template <class Real>
inline constexpr Real kLowest = -std::numeric_limits<Real>::infinity();

// Whether an id between a bag's offsets adds its row.
FUSEGRAD_INLINE bool is_member(const Ids& ids, int64_t id, int64_t padding_idx) {
  return ids.allows(id) && id != padding_idx;
}

FUSEGRAD_INLINE bool is_bad(const Ids& ids, int64_t id) {
  return !ids.allows(id) && !ids.is_gap(id);
}

// The columns that the second pass takes at once. A slot has a whole number of them.
inline constexpr int kMergedColumns = 4;

// Of the ids that are members.
struct alignas(16) Tally {
  int64_t count = 0;
  int64_t first_position = kNone;
};

struct Task {
  int64_t bag = kNone;
  Span span;
  int64_t slot = kNone;
};

struct Slots {
  int stride_bits = 0;
  // 0 if no bag can be long.
  int64_t count = 0;
  int64_t width = 0;
  // The long bag that fills each, or `kNone`.
  int64_t* bags = nullptr;
  Tally* tallies = nullptr;
  // [count, width] each: sums or maxima in the accumulation type, and the maxima's positions.
  void* values = nullptr;
  int64_t* positions = nullptr;

  [[nodiscard]] FUSEGRAD_INLINE Span within(Span bag) const {
    const int64_t almost = (int64_t{1} << stride_bits) - 1;
    return {(bag.begin + almost) >> stride_bits, (bag.end + almost) >> stride_bits};
  }

  [[nodiscard]] FUSEGRAD_INLINE bool is_long(Span bag) const { return within(bag).size() > 1; }
};

struct Pool {
  Ids ids;
  Bags bags;
  Rows table;
  DType dtype = DType::kFloat32;
  int64_t width = 0;
  BagMode mode = BagMode::kSum;
  int64_t padding_idx = kNoPadding;
  // It has only `values`.
  Factors weights;
  // On the GPU, the adjacent columns that a thread takes.
  int access = 1;
  Slots slots;
  void* pooled = nullptr;
  DType pooled_dtype = DType::kFloat32;
  void* scales = nullptr;
  int64_t* winners = nullptr;

  // The first piece also takes the ids before its multiple.
  [[nodiscard]] FUSEGRAD_INLINE Task piece(int64_t slot) const {
    const int64_t multiple = slot << slots.stride_bits;
    const int64_t bag = bags.holding(multiple);
    if (bag == bags.count) return {};
    const Span span = bags.at(bag);
    const Span own = slots.within(span);
    if (own.size() <= 1 || slot < own.begin || slot >= own.end) return {};
    return {bag,
            {slot == own.begin ? span.begin : multiple,
             lesser((slot + 1) << slots.stride_bits, span.end)},
            slot};
  }

  // What a task's sums are divided by.
  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real divisor(const Task& task, const Tally& tally) const {
    const bool divides = mode == BagMode::kMean && task.slot == kNone;
    return divides ? static_cast<Real>(greater<int64_t>(tally.count, 1)) : 1;
  }

  // Once for each task.
  template <class Real>
  FUSEGRAD_INLINE void record(const Task& task, const Tally& tally) const {
    if (task.slot != kNone) {
      slots.tallies[task.slot] = tally;
    } else if (mode == BagMode::kMean) {
      static_cast<Real*>(scales)[task.bag] = 1 / divisor<Real>(task, tally);
    }
  }

  // `value` is the greatest above -inf, first at `position`. With none, that is not read.
  template <class Real>
  FUSEGRAD_INLINE void record_maximum(const Task& task, const Tally& tally, int64_t column,
                                      Real value, int64_t position) const {
    if (task.slot != kNone) {
      static_cast<Real*>(slots.values)[task.slot * slots.width + column] = value;
      slots.positions[task.slot * slots.width + column] = position;
      return;
    }
    int64_t winner = embedding::kGap;
    if (tally.count > 0) {
      // As in PyTorch, the first row stands until another is greater, so only its NaN shows.
      const int64_t first_id = ids[tally.first_position];
      const Real first = load_as<Real>(dtype, table.at<void>(first_id), column);
      const bool is_beaten = value > first;
      winner = (is_beaten ? ids[position] : first_id) * width + column;
      value = is_beaten ? value : first;
    }
    store_as(pooled_dtype, pooled, task.bag * width + column, tally.count > 0 ? value : 0);
    winners[task.bag * width + column] = winner;
  }
};

// Some columns of some of a long bag's slots. Sums are in double, which hides their length.
template <class Real, bool kIsMax>
class Merged {
 public:
  FUSEGRAD_INLINE Merged() {
    for (double& value : values_) value = kIsMax ? kLowest<double> : 0;
    for (int64_t& position : positions_) position = kNone;
  }

  FUSEGRAD_INLINE Merged(const Pool& pass, int64_t slot, int64_t column)
      : tally_(pass.slots.tallies[slot]) {
    const int64_t at = slot * pass.slots.width + column;
    const auto held = read(static_cast<const Real*>(pass.slots.values) + at);
    for (int i = 0; i < kMergedColumns; ++i) values_[i] = held.each[i];
    if constexpr (kIsMax) {
      const auto where = read(pass.slots.positions + at);
      for (int i = 0; i < kMergedColumns; ++i) positions_[i] = where.each[i];
    }
  }

  FUSEGRAD_INLINE void take(const Merged& other) {
    tally_ = {tally_.count + other.tally_.count,
              lesser(tally_.first_position, other.tally_.first_position)};
    for (int i = 0; i < kMergedColumns; ++i) {
      if constexpr (kIsMax) {
        const bool wins = other.values_[i] == values_[i] ? other.positions_[i] < positions_[i]
                                                         : other.values_[i] > values_[i];
        values_[i] = wins ? other.values_[i] : values_[i];
        positions_[i] = wins ? other.positions_[i] : positions_[i];
      } else {
        values_[i] += other.values_[i];
      }
    }
  }

  // When it has all the bag's slots.
  FUSEGRAD_INLINE void finish(const Pool& pass, int64_t bag, int64_t column) const {
    const Task task{bag};
    if (column == 0) pass.record<Real>(task, tally_);
    for (int i = 0; i < kMergedColumns; ++i) {
      if (column + i >= pass.width) continue;
      if constexpr (kIsMax) {
        pass.record_maximum(task, tally_, column + i, static_cast<Real>(values_[i]), positions_[i]);
      } else {
        store_as(pass.pooled_dtype, pass.pooled, bag * pass.width + column + i,
                 values_[i] / pass.divisor<double>(task, tally_));
      }
    }
  }

 private:
  template <class T>
  struct alignas(16) Columns {
    T each[kMergedColumns];
  };

  template <class T>
  static FUSEGRAD_INLINE Columns<T> read(const T* from) {
    return *reinterpret_cast<const Columns<T>*>(from);
  }

  Tally tally_;
  double values_[kMergedColumns];
  int64_t positions_[kIsMax ? kMergedColumns : 1]{};
};

// Calls `visit` with a `Merged` of the type that suits the pass.
template <class Visit>
auto with_merged_type(const Pool& pass, Visit visit) {
  if (pass.dtype == DType::kFloat64) {
    return pass.mode == BagMode::kMax ? visit(Merged<double, true>{})
                                      : visit(Merged<double, false>{});
  }
  return pass.mode == BagMode::kMax ? visit(Merged<float, true>{}) : visit(Merged<float, false>{});
}

}  // namespace fusegrad::bags
