// Reductions across a block's x, or down its y.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/cuda/simt.h"

namespace fusegrad::cuda {

// Combines the values of the threads whose x agree modulo `kApart`, and gives them all the result.
// `threads_x` is a power of two, and the whole block takes part. Above a warp's width it needs
// `kApart` values of shared memory for each warp.
template <int kApart = 1, class T, class Combine>
FUSEGRAD_DEVICE T reduce_across(T value, Combine combine) {
  for (int mask = lesser(threads_x(), kWarpSize) / 2; mask >= kApart; mask /= 2) {
    value = combine(value, shuffle_xor(value, mask));
  }
  const int warps = threads_x() / kWarpSize;
  if (warps <= 1) return value;
  T* of_warps =
      reinterpret_cast<T*>(shared_memory()) + thread_y() * warps * kApart + thread_x() % kApart;
  if (thread_x() % kWarpSize < kApart) of_warps[thread_x() / kWarpSize * kApart] = value;
  sync_block();
  value = of_warps[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warps[warp * kApart]);
  sync_block();
  return value;
}

template <int kApart = 1, class T>
FUSEGRAD_DEVICE T sum_across(T value) {
  return reduce_across<kApart>(value, [](T a, T b) { return a + b; });
}

// Of two sums over a pair of lanes, the one that `mask` picks for this lane. Partners swap the term
// that the other keeps, so one shuffle serves both sums.
template <class T>
FUSEGRAD_DEVICE T trade(int mask, T low, T high) {
  const bool keeps_high = (thread_x() & mask) != 0;
  return (keeps_high ? high : low) + shuffle_xor(keeps_high ? low : high, mask);
}

// Four sums, of which thread x gets number x % 4.
template <class T>
FUSEGRAD_DEVICE T sum_four_across(const T (&values)[4]) {
  const T low = trade(1, values[0], values[1]);
  return sum_across<4>(trade(2, low, trade(1, values[2], values[3])));
}

// Leaves the threads with y = 0 holding the values of all y, joined by `merge(mine, other)`.
// `threads_y` is a power of two. Each thread has a value of shared memory, in use until a barrier.
template <class T, class Merge>
FUSEGRAD_DEVICE void reduce_down(T& value, Merge merge) {
  T* mine = reinterpret_cast<T*>(shared_memory()) + (thread_y() * threads_x() + thread_x());
  for (int half = threads_y() / 2; half > 0; half /= 2) {
    if (thread_y() >= half && thread_y() < 2 * half) *mine = value;
    sync_block();
    if (thread_y() < half) merge(value, mine[static_cast<ptrdiff_t>(half * threads_x())]);
  }
}

// Blocks of `threads` for `teams` teams of about `wanted_lanes` threads each.
inline Launch launch_of_teams(int64_t teams, int64_t wanted_lanes, int threads) {
  const auto lanes =
      static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted_lanes, 1, threads)));
  return {ceil_div<int64_t>(teams, threads / lanes), lanes, threads / lanes,
          lanes > kWarpSize ? threads / kWarpSize * 4 * int{sizeof(double)} : 0};
}

}  // namespace fusegrad::cuda
