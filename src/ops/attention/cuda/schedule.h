// Which rows a block of a sweep owns.
//
// The host does not know the lengths. So it launches blocks for as many tiles as there can be, and
// each finds its own. Blocks of one sequence are adjacent, so that they meet in the L2 cache, and
// its longest walks start first.
#pragma once

#include <bit>

#include "core/cuda/simt.h"
#include "ops/attention/plan.h"

namespace fusegrad::attention::gpu {

struct Schedule {
  int rows_log2;
  // If every sequence has this many places for tiles. Otherwise 0: sequence b's then start at
  // `offset / rows + b`, which wastes at most one each.
  int places_each;
  // The blocks that share a result's columns.
  int parts;
  int64_t places;
  int64_t blocks;

  static Schedule of(const Problem& problem, const Sweep& sweep, const Plan& plan) {
    const Sequences& all = problem.sequences;
    const int each = greater(ceil_div(all.max_length, plan.rows), 1);
    const int64_t packed = all.rows / plan.rows + all.count;
    const auto places = greater<int64_t>(lesser(all.count * each, packed), 1);
    const int parts =
        ceil_div(greater(sweep.sums.scoring.width, sweep.sums.values.width), plan.width);
    return {std::countr_zero<unsigned>(plan.rows), all.count * each <= packed ? each : 0, parts,
            places, places * problem.heads * parts};
  }
};

struct Assignment {
  Sequence sequence;
  int head;
  // The first own row. The block has nothing to do unless that is in the sequence.
  int first;
  int part;

  [[nodiscard]] FUSEGRAD_DEVICE bool is_idle() const { return first >= sequence.length; }
};

// The last sequence whose places start at `place` or before. A warp tries 32 at a time.
FUSEGRAD_DEVICE int64_t sequence_at(const Sequences& all, int rows_log2, int64_t place) {
  const int lane = cuda::thread_x() % kWarpSize;
  int64_t low = 0;
  for (int64_t count = all.count; count > 1;) {
    const int64_t step = (count + kWarpSize - 1) >> 5;
    const int64_t tried = low + lane * step;
    const bool is_before = lane * step < count && (all.offset(tried) >> rows_log2) + tried <= place;
    const int64_t passed = greater(cuda::count_bits(cuda::ballot(is_before)) - 1, 0) * step;
    low += passed;
    count = lesser(step, count - passed);
  }
  return low;
}

// Rows of no sequence, which the blocks of a head take in turn, a row for each warp.
template <class T>
FUSEGRAD_DEVICE void zero_spare_rows(const Sequences& all, const Rows& rows, int head,
                                     int64_t place, int64_t places) {
  const int64_t before = all.first_row();
  const auto used = greater<int64_t>(all.end_row() - before, 0);
  const int warps = cuda::threads_x() / kWarpSize;
  int64_t spare = place * warps + cuda::thread_x() / kWarpSize;
  FUSEGRAD_NO_UNROLL
  for (; rows.data != nullptr && spare < all.rows - used; spare += places * warps) {
    T* to = rows.at<T>({0, spare < before ? spare : spare + used, 0}, 0, head);
    FUSEGRAD_NO_UNROLL
    for (int column = cuda::thread_x() % kWarpSize; column < rows.width; column += kWarpSize) {
      to[column] = T{};
    }
  }
}

// The whole block calls it, after it has awaited earlier kernels.
template <class T>
FUSEGRAD_DEVICE Assignment start_block(const Problem& problem, const Sweep& sweep,
                                       const Schedule& schedule) {
  const Sequences& all = problem.sequences;
  const uint32_t rest = cuda::block_index() / schedule.parts;
  const auto part = static_cast<int>(cuda::block_index() % schedule.parts);
  const auto head = static_cast<int>(rest % problem.heads);
  const uint32_t place = rest / problem.heads;
  if (all.is_jagged() && part == 0) {
    zero_spare_rows<T>(all, sweep.sums.scoring, head, place, schedule.places);
    zero_spare_rows<T>(all, sweep.sums.values, head, place, schedule.places);
  }
  if (all.count == 0) return {};
  const bool is_even = schedule.places_each > 0;
  const Sequence sequence =
      all.at(is_even ? place / schedule.places_each : sequence_at(all, schedule.rows_log2, place));
  const int64_t turn = is_even ? place % schedule.places_each
                               : place - (sequence.start >> schedule.rows_log2) - sequence.index;
  const int tiles = (sequence.length + (1 << schedule.rows_log2) - 1) >> schedule.rows_log2;
  if (turn < 0 || turn >= tiles) return {};
  return {sequence, head, sweep.tile_at(static_cast<int>(turn), tiles) << schedule.rows_log2, part};
}

}  // namespace fusegrad::attention::gpu
