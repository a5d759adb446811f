// Reductions over the threads that share a `thread_y`.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/cuda/simt.h"

namespace fusegrad::cuda {

// Gives every thread the result. `threads_x` is a power of two, and the whole block takes part.
// Above a warp's width it needs a value of shared memory for each warp.
template <class T, class Combine>
FUSEGRAD_DEVICE T reduce_across(T value, Combine combine) {
  for (int mask = lesser(threads_x(), kWarpSize) / 2; mask > 0; mask /= 2) {
    value = combine(value, shuffle_xor(value, mask));
  }
  const int warps = threads_x() / kWarpSize;
  if (warps <= 1) return value;
  T* of_warps = reinterpret_cast<T*>(shared_memory()) + thread_y() * warps;
  if (thread_x() % kWarpSize == 0) of_warps[thread_x() / kWarpSize] = value;
  sync_block();
  value = of_warps[0];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warps[warp]);
  sync_block();
  return value;
}

template <class T>
FUSEGRAD_DEVICE T sum_across(T value) {
  return reduce_across(value, [](T a, T b) { return a + b; });
}

// Blocks of `threads` for `teams` teams of about `wanted_lanes` threads each.
inline Launch launch_of_teams(int64_t teams, int64_t wanted_lanes, int threads) {
  const auto lanes =
      static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted_lanes, 1, threads)));
  return {ceil_div<int64_t>(teams, threads / lanes), lanes, threads / lanes,
          lanes > kWarpSize ? threads / kWarpSize * int{sizeof(double)} : 0};
}

}  // namespace fusegrad::cuda
