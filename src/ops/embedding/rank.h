// Numbers the distinct ids of sorted entries, so that their sums fill a table without holes.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "ops/embedding/runs.h"

namespace fusegrad::embedding {

struct alignas(16) Tally {
  int64_t entries = 0;
  int64_t distinct = 0;

  FUSEGRAD_INLINE void operator+=(const Tally& other) {
    entries += other.entries;
    distinct += other.distinct;
  }
};

// It takes two passes, so that the caller can allocate between them. The first tallies each stretch
// of the terms that have a key. The second lists them again, with that key's rank in its place.
struct Rank {
  Terms sorted;
  int64_t stretch = 0;
  // One for each stretch, and then their total, which the second pass writes.
  Tally* tallies = nullptr;
  int64_t* ranked = nullptr;
  // The key of each rank.
  int64_t* ids = nullptr;

  [[nodiscard]] FUSEGRAD_INLINE int64_t stretches() const {
    return ceil_div(sorted.count, stretch);
  }

  // `through` counts the terms up to this one, and this one.
  FUSEGRAD_INLINE void list(int64_t entry, bool is_first, Tally through) const {
    const int64_t position = entry & ((int64_t{1} << sorted.key_shift) - 1);
    ranked[through.entries - 1] = (through.distinct - 1) << sorted.key_shift | position;
    if (is_first) ids[through.distinct - 1] = entry >> sorted.key_shift;
  }
};

// A stretch for that many terms. Each one adds up the tallies before it, so there are few.
int64_t stretch_for(Device device, int64_t terms);

void tally(const Context& context, const Rank& pass);
// Between the passes. It waits for the GPU.
Tally total_of(const Context& context, const Rank& pass);
void list_ranks(const Context& context, const Rank& pass);

namespace gpu {

inline constexpr int kRankTile = 2048;

void tally(const Context& context, const Rank& pass);
void list_ranks(const Context& context, const Rank& pass);

}  // namespace gpu
}  // namespace fusegrad::embedding
