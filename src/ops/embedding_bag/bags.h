// Which positions of the ids belong to which bag.
#pragma once

#include <cstdint>

#include "core/compiler.h"
#include "core/sequences.h"

namespace fusegrad::bags {

struct Span {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] FUSEGRAD_INLINE int64_t size() const { return end - begin; }
};

struct Bags {
  int64_t count = 0;
  int64_t positions = 0;
  // Null if each bag has `longest` ids.
  Integers offsets;
  int64_t listed_offsets = 0;
  // No bag has more ids.
  int64_t longest = 0;
  float bags_per_position = 0;

  [[nodiscard]] FUSEGRAD_INLINE bool is_jagged() const { return offsets.data != nullptr; }

  // For `bag` up to and including `count`, which stands for the positions that are left over.
  [[nodiscard]] FUSEGRAD_INLINE int64_t start(int64_t bag) const {
    if (!is_jagged()) return bag * longest;
    return bag < listed_offsets ? offsets[bag] : positions;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool allows(int64_t bag, Span span) const {
    return (bag == 0 ? span.begin == 0 : span.begin >= 0) && span.begin <= span.end &&
           span.end <= positions;
  }

  [[nodiscard]] FUSEGRAD_INLINE Span unchecked(int64_t bag) const {
    return {start(bag), start(bag + 1)};
  }

  // A GPU's threads run on for a while after an assert, so a bag with bad offsets is empty.
  [[nodiscard]] FUSEGRAD_INLINE Span at(int64_t bag) const {
    const Span span = unchecked(bag);
    return allows(bag, span) ? span : Span{};
  }

  // The bag that has `position`, or `count`. Each step of the search waits for memory, so it
  // starts where bags of one length would put the position, and widens from there.
  [[nodiscard]] FUSEGRAD_INLINE int64_t holding(int64_t position) const {
    if (!is_jagged()) return position / longest;
    int64_t low =
        lesser(static_cast<int64_t>(static_cast<float>(position) * bags_per_position), count);
    int64_t high = low + 1;
    for (int64_t step = 1; low > 0 && start(low) > position; step *= 8) {
      high = low;
      low = greater<int64_t>(low - step, 0);
    }
    for (int64_t step = 1; high <= count && start(high) <= position; step *= 8) {
      low = high;
      high = lesser(high + step, count + 1);
    }
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      if (start(middle) <= position) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

}  // namespace fusegrad::bags
