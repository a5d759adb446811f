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
    cuda::arrive_at_cluster();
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
    if (cuda::threads_x() > kWarpSize) across_warps(sums...);
    if (grid_.clustered) across_blocks(sums...);
    ++round_;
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
    const int warps = cuda::threads_x() >> 5;
    T* const slots = reinterpret_cast<T*>(cuda::shared_memory() + kClusterBytes) +
                     ((round_ & 1) * cuda::threads_y() + cuda::thread_y()) * warps * kMaxSums;
    T* mine = slots + (cuda::thread_x() >> 5) * kMaxSums;
    if (lane() == 0) ((*mine++ = sums), ...);
    cuda::sync_block();
    add_slots(slots, warps, sums...);
  }

  // Here too the sets alternate: a block sends round n + 1 only when all its warps have read n.
  template <class... Sums>
  FUSEGRAD_DEVICE void across_blocks(Sums&... sums) {
    // Waiting only now for the others to open their mailboxes lets the first loads go ahead.
    if (round_ == 0) cuda::wait_for_cluster();
    cuda::Mailbox& box = mailbox(round_ & 1);
    T* const slots = reinterpret_cast<T*>(cuda::shared_memory() + kMailboxBytes) +
                     (round_ & 1) * kMaxClusterSize * kMaxSums;
    T* mine = slots + tile_ * kMaxSums;
    if (cuda::thread_x() == 0) box.expect(grid_.tiles * sizeof...(Sums) * sizeof(T));
    if (cuda::thread_x() < grid_.tiles) (box.send(cuda::thread_x(), mine++, sums), ...);
    box.wait(round_ >> 1);
    add_slots(slots, grid_.tiles, sums...);
  }

  template <class... Sums>
  static FUSEGRAD_DEVICE void add_slots(const T* slots, int count, Sums&... sums) {
    // A few slots are quicker read by every lane than shuffled.
    if (count <= 4) {
      ((sums = 0), ...);
      FUSEGRAD_NO_UNROLL
      for (; count > 0; --count, slots += kMaxSums) {
        const T* theirs = slots;
        ((sums += *theirs++), ...);
      }
    } else {
      const T* theirs = slots + lane() * kMaxSums;
      ((sums = lane() < count ? *theirs++ : 0), ...);
      across_lanes(kWarpSize, sums...);
    }
  }

  static FUSEGRAD_DEVICE int lane() { return cuda::thread_x() & (kWarpSize - 1); }

  static FUSEGRAD_DEVICE cuda::Mailbox& mailbox(int index) {
    static_assert(2 * sizeof(cuda::Mailbox) == kMailboxBytes);
    return reinterpret_cast<cuda::Mailbox*>(cuda::shared_memory())[index];
  }

  const GpuGrid& grid_;
  int tile_;
  int round_ = 0;
};

}  // namespace fusegrad::row::gpu
