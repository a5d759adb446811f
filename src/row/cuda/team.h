// The threads that share a row: some lanes of a warp, several warps, or a cluster's blocks.
#pragma once

#include "core/cuda/simt.h"
#include "row/math.h"
#include "row/plan.h"

namespace fusegrad::row::gpu {

// Every thread of the block must construct it and make the same calls.
template <class T>
class Team {
 public:
  FUSEGRAD_DEVICE Team(const GpuGrid& grid, int tile) : grid_(grid), tile_(tile) {
    if (!grid.clustered) return;
    if (cuda::thread_x() == 0) {
      mailbox(0).open();
      mailbox(1).open();
    }
    cuda::sync_block();
    cuda::sync_cluster();
  }

  // Makes a lane's stores visible to the team's other lanes in this block.
  static FUSEGRAD_DEVICE void sync() {
    if (cuda::threads_x() > kWarpSize) {
      cuda::sync_block();
    } else {
      cuda::sync_warp();
    }
  }

  // Leaves each thread with the team's totals, added in a fixed order.
  template <class... Sums>
  FUSEGRAD_DEVICE void sum(Sums&... sums) {
    static_assert(sizeof...(Sums) <= kMaxSums);
    // A constant count for the commonest teams lets their shuffles run without branches.
    if (cuda::threads_x() >= kWarpSize) {
      across_lanes(kWarpSize, sums...);
    } else {
      across_lanes(cuda::threads_x(), sums...);
    }
    if (cuda::threads_x() > kWarpSize || grid_.clustered) across_warps(sums...);
  }

  // Chan's merge for many parts at once: their mean first, then their spread around it.
  FUSEGRAD_DEVICE Moments<T> merge(const Moments<T>& mine, bool centered) {
    T count = mine.count;
    T total = mine.count * (mine.pivot + mine.offset);
    sum(count, total);
    const T inverse_count = count > 0 ? 1 / count : 0;
    const T pivot = total * inverse_count;
    const T distance = mine.count > 0 ? (mine.pivot - pivot) + mine.offset : 0;
    T distances = mine.count * distance;
    T squares = mine.squares + distances * distance;
    sum(distances, squares);
    return Moments<T>::around(pivot, count, inverse_count, distances, squares, centered);
  }

 private:
  template <class... Sums>
  static FUSEGRAD_DEVICE void across_lanes(int lanes, Sums&... sums) {
    FUSEGRAD_UNROLL
    for (int mask = 1; mask < kWarpSize; mask *= 2) {
      if (mask >= lanes) break;
      ((sums += cuda::shuffle_xor(sums, mask)), ...);
    }
  }

  // Rounds alternate between two sets of slots. A warp can start round n + 2 only after every
  // warp has joined round n + 1, and so has read round n: one barrier a round is enough.
  template <class... Sums>
  FUSEGRAD_DEVICE void across_warps(Sums&... sums) {
    const int lane = cuda::thread_x() & (kWarpSize - 1);
    const int warps = cuda::threads_x() >> 5;
    const int count = grid_.clustered ? warps * grid_.tiles : warps;
    T* const slots = reinterpret_cast<T*>(cuda::shared_memory() + kMailboxBytes) +
                     ((round_ & 1) * cuda::threads_y() + cuda::thread_y()) * count * kMaxSums;
    T* mine = slots + (cuda::thread_x() >> 5) * kMaxSums;
    if (grid_.clustered) {
      cuda::Mailbox& box = mailbox(round_ & 1);
      if (cuda::thread_x() == 0) box.expect(count * sizeof...(Sums) * sizeof(T));
      mine += tile_ * warps * kMaxSums;
      if (lane < grid_.tiles) (box.send(lane, mine++, sums), ...);
      box.wait(round_ >> 1);
    } else {
      if (lane == 0) ((*mine++ = sums), ...);
      cuda::sync_block();
    }
    ++round_;

    ((sums = 0), ...);
    // A few slots are quicker read by every lane than shuffled.
    const bool few = count <= 4;
    FUSEGRAD_NO_UNROLL
    for (int slot = few ? 0 : lane; slot < count; slot += few ? 1 : kWarpSize) {
      const T* theirs = slots + slot * kMaxSums;
      ((sums += *theirs++), ...);
    }
    if (!few) across_lanes(kWarpSize, sums...);
  }

  static FUSEGRAD_DEVICE cuda::Mailbox& mailbox(int index) {
    static_assert(2 * sizeof(cuda::Mailbox) == kMailboxBytes);
    return reinterpret_cast<cuda::Mailbox*>(cuda::shared_memory())[index];
  }

  const GpuGrid& grid_;
  int tile_;
  int round_ = 0;
};

}  // namespace fusegrad::row::gpu
