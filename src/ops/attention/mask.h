// Which items of a sequence see which, as a few runs of indices. So a tile is judged at once.
#pragma once

#include <cstdint>

#include "core/compiler.h"

namespace fusegrad::attention {

// The union of some runs, any of which may be empty.
struct Reach {
  static constexpr int kNoTile = INT32_MAX;

  struct Run {
    int begin;
    int end;
  };

  Run runs[4];

  // The start of the first tile of `step` items from `first` on that it touches, or `kNoTile`.
  [[nodiscard]] FUSEGRAD_INLINE int next_tile(int first, int step) const {
    int found = kNoTile;
    for (const Run& run : runs) {
      const int begin = greater(run.begin, first);
      if (begin < run.end) found = lesser(found, begin / step * step);
    }
    return found;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool has_run_over(int first, int count) const {
    bool found = false;
    for (const Run& run : runs) found |= run.begin <= first && first + count <= run.end;
    return found;
  }

  // Bit n is for item `first + n`.
  [[nodiscard]] FUSEGRAD_INLINE uint64_t bits_from(int first) const {
    uint64_t bits = 0;
    for (const Run& run : runs) bits |= lowest(run.end - first) & ~lowest(run.begin - first);
    return bits;
  }

 private:
  static FUSEGRAD_INLINE uint64_t lowest(int count) {
    return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << greater(count, 0)) - 1;
  }
};

// What all the sequences share. Neither number is much above their greatest length.
struct MaskRule {
  bool causal;
  // No window is one of that length.
  int window;
  int context;
};

// The context items share the first position, and the targets the last.
class Mask {
 public:
  FUSEGRAD_INLINE Mask(const MaskRule& rule, int length, int targets)
      : rule_(rule),
        length_(length),
        shift_(greater(rule.context - 1, 0)),
        last_(greater(length - shift_ - targets, 0)) {}

  // The keys that any of these queries see, or the queries that see any of these keys.
  [[nodiscard]] FUSEGRAD_INLINE Reach of_any(bool are_keys, int first, int count) const {
    return first < length_ ? reach(are_keys, first, last_of(first, count)) : Reach{};
  }

  // Likewise, some of those that all of them have in common.
  [[nodiscard]] FUSEGRAD_INLINE Reach of_all(bool are_keys, int first, int count) const {
    return first < length_ ? reach(are_keys, last_of(first, count), first) : Reach{};
  }

 private:
  [[nodiscard]] FUSEGRAD_INLINE int last_of(int first, int count) const {
    return lesser(first + count, length_) - 1;
  }

  [[nodiscard]] FUSEGRAD_INLINE int position_of(int item) const {
    return lesser(greater(item - shift_, 0), last_);
  }

  // The first item at that position or a later one.
  [[nodiscard]] FUSEGRAD_INLINE int first_at(int position) const {
    return position <= 0 ? 0 : position > last_ ? length_ : position + shift_;
  }

  // Both ends of each run rise with the item. These begin as `from`'s do, and end as `to`'s.
  [[nodiscard]] FUSEGRAD_INLINE Reach reach(bool are_keys, int from, int to) const {
    const int low = position_of(from);
    const int high = position_of(to);
    const bool has_earlier = !are_keys || !rule_.causal;
    const bool has_later = are_keys || !rule_.causal;
    const bool meets_context = rule_.context > 0 && (are_keys ? low < last_ : low == 0);
    return {{{first_at(low - rule_.window), has_earlier ? first_at(high) : 0},
             {from, to + 1},
             {first_at(low + 1), has_later ? first_at(high + rule_.window + 1) : 0},
             {0, meets_context ? first_at(are_keys ? 1 : last_) : 0}}};
  }

  MaskRule rule_;
  int length_;
  int shift_;
  int last_;
};

}  // namespace fusegrad::attention
