// A block's shared memory, through which its loader feeds the warpgroups that multiply.
//
// One ring holds the tasks' own rows. Two more hold the steps' walked rows, `scoring` and `values`
// apart, since one of them is done with half a step before the other.
#pragma once

#include "core/cuda/warpgroup.h"
#include "ops/attention/cuda/activation.h"
#include "ops/attention/hopper/tables.h"

namespace fusegrad::attention::hopper {

using cuda::Lane;
using cuda::lane;
using cuda::Ring;
using cuda::Turn;
using cuda::uniform;

// What the loader tells the warpgroups of a task.
struct Briefing {
  static constexpr int kNoTask = -1;

  alignas(16) Mask mask;
  Sequence sequence;
  int head;
  // Its sweep, or `kNoTask` after the last.
  int part;
  // Each warpgroup's first own row.
  int firsts[kMostGroups];
};

// What it tells one warpgroup of a step: the first walked row, with flags in its low bits.
struct Step {
  // Only the other warpgroup needs this tile.
  static constexpr int kSkipped = 1;
  // Every pair is seen.
  static constexpr int kWhole = 2;
  // None of its items is context or a target.
  static constexpr int kBanded = 4;
  // The sequence ends in its first half, so the other half's dots are zeros.
  static constexpr int kShort = 8;
  // The last that this warpgroup needs.
  static constexpr int kEndsWalk = 16;
  static constexpr int kEndsTask = 32;

  int word;

  [[nodiscard]] FUSEGRAD_DEVICE int first() const { return word & -kTile; }
  [[nodiscard]] FUSEGRAD_DEVICE bool is(int flag) const { return (word & flag) != 0; }

  // Calls `visit(i)` for every `kStride`th of a thread's 32 values, but not past a short step's
  // half.
  template <int kStride = 1, class Visit>
  FUSEGRAD_DEVICE void for_each_value(Visit visit) const {
    FUSEGRAD_UNROLL
    for (int i = 0; i < 16; i += kStride) visit(i);
    if (is(kShort)) return;
    FUSEGRAD_UNROLL
    for (int i = 16; i < 32; i += kStride) visit(i);
  }
};

// Up to 64 rows of one tensor, which the loader wants copied.
struct Copy {
  const char* from;
  int64_t stride;
  // Null if a further copy follows for the same barrier.
  cuda::MBarrier* filled;
  // Of its tiles, in bytes from the start of shared memory.
  int to;
  int bytes;
  // 0 after the last copy.
  int rows;
};

struct CopyQueue {
  static constexpr int kStages = kMostStages;
  static constexpr int kStarters = 2;

  Ring<kStages> ring;
  cuda::MBarrier landed[kStages];
  Copy posted[kStages];
};

struct Control {
  // A briefing is read until its task ends, which is after its own rows are released.
  static constexpr int kBriefings = 2 * kMostOwnStages;

  Ring<kMostOwnStages> own;
  Ring<kMostStages> scoring;
  Ring<kMostStages> values;
  // They come with `scoring`.
  Step steps[kMostStages][kMostGroups];
  Briefing briefings[kBriefings];
  CopyQueue copies;

  // Each warp calls it, before the block's barrier.
  FUSEGRAD_DEVICE void open(int warp, const Plan& plan) {
    if (warp >= kMostStages || !cuda::elect_one()) return;
    // The loader, the copier if there is one, and the loader's copies of tables.
    const int writers = plan.uses_tma ? kWarpSize : 2 * kWarpSize;
    const int with_tables = writers + (plan.variant.reads_pairs ? kWarpSize : 0);
    const int readers = plan.groups * cuda::kWarpgroupThreads;
    if (warp < kMostOwnStages) own.open(warp, with_tables, readers);
    scoring.open(warp, with_tables, readers);
    values.open(warp, writers, readers);
    if (!plan.uses_tma) {
      copies.ring.open(warp, kWarpSize, (CopyQueue::kStarters + 1) * kWarpSize);
      copies.landed[warp].open(2 * CopyQueue::kStarters * kWarpSize);
    }
    cuda::publish_shared_memory();
  }
};

// They come with the briefings, and with `scoring`.
struct Tables {
  TaskTables of_tasks[Control::kBriefings];
  StepTables of_steps[kMostStages];
};

static_assert(sizeof(Control) <= kControlBytes && sizeof(Tables) <= kTableBytes);

class QuickBuckets;

template <class T, Variant kVariant>
class Pipeline {
 public:
  // Of 64 rows of one tensor.
  static constexpr int kTiles = kVariant.width * sizeof(T) / 128;
  static constexpr int kOwnTiles = (kVariant.differentiates ? 2 : 1) * kTiles;

  FUSEGRAD_DEVICE explicit Pipeline(const Plan& plan)
      : plan_(plan), memory_(cuda::aligned_shared_memory()) {}

  [[nodiscard]] FUSEGRAD_DEVICE Control& control() const {
    return *reinterpret_cast<Control*>(memory_);
  }

  // These two only if it reads pairs.
  [[nodiscard]] FUSEGRAD_DEVICE QuickBuckets& buckets() const {
    return *reinterpret_cast<QuickBuckets*>(memory_ + kControlBytes);
  }

  [[nodiscard]] FUSEGRAD_DEVICE Tables& tables() const {
    return *reinterpret_cast<Tables*>(memory_ + kControlBytes + kCellBytes);
  }

  [[nodiscard]] FUSEGRAD_DEVICE unsigned char* scratch_of(int warp) const {
    return memory_ + kVariant.fixed_bytes() - (warp + 1) * kVariant.scratch_bytes_per_warp();
  }

  // The tiles of `scoring`, then those of `values`.
  [[nodiscard]] FUSEGRAD_DEVICE cuda::Tile* own(int stage, int group) const {
    return scoring(plan_.stages) + (stage * plan_.groups + group) * kOwnTiles;
  }

  [[nodiscard]] FUSEGRAD_DEVICE cuda::Tile* scoring(int stage) const {
    return reinterpret_cast<cuda::Tile*>(memory_ + kVariant.fixed_bytes()) + stage * 2 * kTiles;
  }

  [[nodiscard]] FUSEGRAD_DEVICE cuda::Tile* values(int stage) const {
    return scoring(stage) + kTiles;
  }

 private:
  const Plan& plan_;
  unsigned char* memory_;
};

}  // namespace fusegrad::attention::hopper
