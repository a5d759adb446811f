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

    // Bit n is for item `first + n`.
    [[nodiscard]] FUSEGRAD_INLINE uint64_t bits_from(int first) const {
      return all_from(begin - first) & ~all_from(end - first);
    }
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

  [[nodiscard]] FUSEGRAD_INLINE bool touches(int first, int count) const {
    bool found = false;
    for (const Run& run : runs) found |= greater(run.begin, first) < lesser(run.end, first + count);
    return found;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool has_run_over(int first, int count) const {
    bool found = false;
    for (const Run& run : runs) found |= greater(run.begin - first, first + count - run.end) <= 0;
    return found;
  }

  [[nodiscard]] FUSEGRAD_INLINE uint64_t bits_from(int first) const {
    uint64_t bits = 0;
    for (const Run& run : runs) bits |= run.bits_from(first);
    return bits;
  }

  // The shortest run that holds them all.
  [[nodiscard]] FUSEGRAD_INLINE Run hull() const {
    Run hull{kNoTile, 0};
    for (const Run& run : runs) {
      hull.begin = lesser(hull.begin, run.begin < run.end ? run.begin : kNoTile);
      hull.end = greater(hull.end, run.begin < run.end ? run.end : 0);
    }
    return hull;
  }

 private:
  static FUSEGRAD_INLINE uint64_t all_from(int bit) {
#ifdef __CUDA_ARCH__
    // This shift is defined for any count.
    uint64_t bits = 0;
    asm("shl.b64 %0, 0xFFFFFFFFFFFFFFFF, %1;" : "=l"(bits) : "r"(greater(bit, 0)));
    return bits;
#else
    return bit >= 64 ? 0 : ~uint64_t{0} << greater(bit, 0);
#endif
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
      : window_(rule.window),
        ahead_(rule.causal ? 0 : rule.window),
        context_(rule.context),
        length_(length),
        shift_(greater(rule.context - 1, 0)),
        last_(greater(length - shift_ - targets, 0)) {}

  // The keys that any of these queries see, or the queries that see any of these keys.
  [[nodiscard]] FUSEGRAD_INLINE Reach of_any(bool are_keys, int first, int count) const {
    return reach(are_keys, first, last_of(first, count), first < length_);
  }

  // Likewise, some of those that all of them have in common.
  [[nodiscard]] FUSEGRAD_INLINE Reach of_all(bool are_keys, int first, int count) const {
    return reach(are_keys, last_of(first, count), first, first < length_);
  }

  // Whether none of these items is context or a target. Among such items, the mask is a band.
  [[nodiscard]] FUSEGRAD_INLINE bool are_ordinary(int first, int count) const {
    return greater(context_ - first, lesser(first + count, length_) - last_ - shift_) <= 0;
  }

  // What an ordinary item has among the ordinary ones of the other side.
  [[nodiscard]] FUSEGRAD_INLINE Reach::Run band_of(bool is_key, int item) const {
    const int end = lesser(item + after(is_key) + 1, length_);
    return {item - before(is_key), item < length_ ? end : 0};
  }

 private:
  [[nodiscard]] FUSEGRAD_INLINE int last_of(int first, int count) const {
    return lesser(first + count, length_) - 1;
  }

  [[nodiscard]] FUSEGRAD_INLINE int position_of(int item) const {
    return lesser(greater(item - shift_, 0), last_);
  }

  // How many positions an item reaches either way.
  [[nodiscard]] FUSEGRAD_INLINE int before(bool is_key) const { return is_key ? ahead_ : window_; }
  [[nodiscard]] FUSEGRAD_INLINE int after(bool is_key) const { return is_key ? window_ : ahead_; }

  // The first item at that position or a later one.
  [[nodiscard]] FUSEGRAD_INLINE int first_at(int position) const {
    const int item = position > last_ ? length_ : position + shift_;
    return position > 0 ? item : 0;
  }

  // Both ends of each run rise with the item. These begin as `from`'s do, and end as `to`'s.
  // It is all selects: a branch would take a lone GPU warp longer than the work that it saves.
  [[nodiscard]] FUSEGRAD_INLINE Reach reach(bool are_keys, int from, int to, bool exists) const {
    const int low = position_of(from);
    const int high = position_of(to);
    const int context_end = first_at(are_keys ? 1 : last_);
    const int meets_context_below = context_ > 0 ? (are_keys ? last_ : 1) : 0;
    Reach found{{{first_at(low - before(are_keys)), first_at(high)},
                 {from, to + 1},
                 {first_at(low + 1), first_at(high + after(are_keys) + 1)},
                 {0, low < meets_context_below ? context_end : 0}}};
    if (before(are_keys) == 0) found.runs[0].end = 0;
    if (after(are_keys) == 0) found.runs[2].end = 0;
    for (Reach::Run& run : found.runs) run.end = exists ? run.end : 0;
    return found;
  }

  int window_;
  // The window, or 0 if causal.
  int ahead_;
  int context_;
  int length_;
  int shift_;
  int last_;
};

}  // namespace fusegrad::attention
