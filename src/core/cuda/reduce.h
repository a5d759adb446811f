// Reductions over the threads that share a `thread_y`.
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

// Four sums, of which thread x gets number x % 4. Partners swap the halves that the other keeps,
// which takes a third of the shuffles.
template <class T>
FUSEGRAD_DEVICE T sum_four_across(const T (&values)[4]) {
  const auto trade = [](T low, T high, int mask) {
    const bool keeps_high = (thread_x() & mask) != 0;
    return (keeps_high ? high : low) + shuffle_xor(keeps_high ? low : high, mask);
  };
  const T low = trade(values[0], values[1], 1);
  return sum_across<4>(trade(low, trade(values[2], values[3], 1), 2));
}

// Blocks of `threads` for `teams` teams of about `wanted_lanes` threads each.
inline Launch launch_of_teams(int64_t teams, int64_t wanted_lanes, int threads) {
  const auto lanes =
      static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted_lanes, 1, threads)));
  return {ceil_div<int64_t>(teams, threads / lanes), lanes, threads / lanes,
          lanes > kWarpSize ? threads / kWarpSize * 4 * int{sizeof(double)} : 0};
}

}  // namespace fusegrad::cuda
