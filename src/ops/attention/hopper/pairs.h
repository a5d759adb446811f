// Finds the bias of a thread's 32 pairs, and applies the dense mask to them.
#pragma once

#include "ops/attention/hopper/pipeline.h"

namespace fusegrad::attention::hopper {

// A warp's part of a step: 16 own rows, and 64 walked ones.
struct Patch {
  const Briefing& task;
  bool owns_keys;
  int own;
  int walked;
  Lane lane{};

  // Its pairs have this many distances. Number n is `walked - own - 15 + n`.
  static constexpr int kDiagonals = 16 + kTile - 1;

  [[nodiscard]] FUSEGRAD_DEVICE int diagonal_of(int value) const {
    return lane.column(value) - lane.row(value) + 15;
  }

  // An item past the sequence's end stands as its last one.
  [[nodiscard]] FUSEGRAD_DEVICE int clamped(int item) const {
    return lesser(item, task.sequence.length - 1);
  }

  [[nodiscard]] FUSEGRAD_DEVICE int own_of(int value) const {
    return clamped(own + lane.row(value));
  }

  [[nodiscard]] FUSEGRAD_DEVICE int walked_of(int value) const {
    return clamped(walked + lane.column(value));
  }
};

// The cells of buckets.h, for gaps that are doubles. A subtraction then gives a gap's size and its
// leading bits at once, on units that nothing else here uses. It is exact for times in [0, 2^52).
class QuickBuckets {
 public:
  // From a cell that has two different edges.
  static constexpr int kUndecided = -1;

  FUSEGRAD_DEVICE explicit QuickBuckets(void* memory) : cells_(static_cast<QuickCell*>(memory)) {}

  // The whole block calls it, before a barrier.
  FUSEGRAD_DEVICE void fill(const Buckets& buckets) const {
    const int index = cuda::thread_x();
    if (buckets.cells == nullptr || index >= kCellBytes / int{sizeof(QuickCell)}) return;
    // The gaps 0 to 3 have fewer than three bits.
    const Cell cell = buckets.cells[index >= 12 ? index - 8 : index / 4 + (index > 8 ? 1 : 0)];
    const bool is_crowded = cell.highest > cell.lowest &&
                            static_cast<uint64_t>(buckets.edges[cell.highest - 1]) != cell.edge;
    cells_[index] = {4 * static_cast<double>(cell.edge), cell.lowest,
                     is_crowded ? kUndecided : cell.highest};
  }

  static FUSEGRAD_DEVICE bool takes(int64_t time) { return time >> 52 == 0; }

  // 2^54 + 4 * time. The factor keeps the exponents of the gaps 0 and 2 apart in their low bits.
  static FUSEGRAD_DEVICE double as_double(int64_t time) {
    return bit_cast<double>(time | int64_t{1023 + 54} << 52);
  }

  [[nodiscard]] FUSEGRAD_DEVICE int between(double first, double second) const {
    const double gap = first - second;
    // Six bits of the exponent and two after the leading one, as a count of bytes.
    const uint32_t place = static_cast<uint32_t>(bit_cast<uint64_t>(gap) >> 32) >> 14 & 0xFF0;
    const auto cell = *reinterpret_cast<const QuickCell*>(reinterpret_cast<char*>(cells_) + place);
    return magnitude(gap) < cell.edge ? cell.below : cell.above;
  }

 private:
  struct alignas(16) QuickCell {
    double edge;
    int below;
    int above;
  };

  QuickCell* cells_;
};

class Pairs {
 public:
  FUSEGRAD_DEVICE Pairs(const Problem& problem, const Patch& patch, void* cells, void* scratch)
      : problem_(problem),
        patch_(patch),
        quick_(cells),
        scratch_(*static_cast<Scratch*>(scratch)) {}

  // The buckets are zeros without a time table.
  template <class T>
  FUSEGRAD_DEVICE void find(float (&biases)[32], int (&buckets)[32]) const {
    const Bias& bias = problem_.bias;
    const bool has_positions = bias.position.data != nullptr;
    const bool has_times = bias.time.data != nullptr;
    cuda::sync_warp();
    if (has_positions) stage_positions();
    if (has_times) {
      find_buckets(buckets);
    } else {
      FUSEGRAD_UNROLL
      for (int& each : buckets) each = 0;
    }
    read_dense<T>(biases);
    if (has_times) {
      const auto* table = cuda::advance(bias.time.of_head<float>(patch_.task.head), 0);
      FUSEGRAD_UNROLL
      for (int i = 0; i < 32; ++i) biases[i] += table[buckets[i]];
    }
    if (has_positions) {
      cuda::sync_warp();
      FUSEGRAD_UNROLL
      for (int i = 0; i < 32; ++i) biases[i] += scratch_.positions[patch_.diagonal_of(i)];
    }
  }

  FUSEGRAD_DEVICE void apply_dense_mask(gpu::SeenPairs& seen) const {
    if (problem_.dense_mask == nullptr) return;
    for_each_in(problem_.dense_mask, problem_.mask_strides, [&](int i, uint8_t sees) {
      if (sees == 0) seen.hide(i);
    });
  }

 private:
  struct Scratch {
    alignas(16) double times[kTile];
    float positions[3 * kWarpSize];
    int buckets[16][kWarpSize];
  };

  [[nodiscard]] FUSEGRAD_DEVICE int lane() const { return patch_.lane.index; }

  template <class Element, class Visit>
  FUSEGRAD_DEVICE void for_each_in(const Element* dense, const PairStrides& strides,
                                   Visit visit) const {
    dense += strides.at(patch_.task.sequence.index, patch_.task.head, 0, 0);
    const int64_t own = patch_.owns_keys ? strides.key : strides.query;
    const int64_t walked = patch_.owns_keys ? strides.query : strides.key;
    Patch patch = patch_;
    patch.lane = {};
    FUSEGRAD_UNROLL
    for (int i = 0; i < 32; ++i)
      visit(i, dense[patch.own_of(i) * own + patch.walked_of(i) * walked]);
  }

  template <class T>
  FUSEGRAD_DEVICE void read_dense(float (&biases)[32]) const {
    const Bias& bias = problem_.bias;
    if (bias.dense == nullptr) {
      FUSEGRAD_UNROLL
      for (float& each : biases) each = 0;
    } else if (sizeof(T) == 4 || bias.dense_dtype == DType::kFloat32) {
      for_each_in(static_cast<const float*>(bias.dense), bias.dense_strides,
                  [&](int i, float value) { biases[i] = value; });
    } else {
      for_each_in(static_cast<const T*>(bias.dense), bias.dense_strides,
                  [&](int i, T value) { biases[i] = widen(value); });
    }
  }

  FUSEGRAD_DEVICE void stage_positions() const {
    const Bias& bias = problem_.bias;
    const auto* table = bias.position.of_head<float>(patch_.task.head);
    FUSEGRAD_UNROLL
    for (int n = 0; n < 3 * kWarpSize; n += kWarpSize) {
      const int ahead = patch_.walked - patch_.own - 15 + n + lane();
      const auto entry = static_cast<uint32_t>(bias.middle + (patch_.owns_keys ? -ahead : ahead));
      scratch_.positions[n + lane()] = table[lesser<uint32_t>(entry, 2 * bias.middle)];
    }
  }

  FUSEGRAD_DEVICE void find_buckets(int (&buckets)[32]) const {
    const Bias& bias = problem_.bias;
    const int64_t start = patch_.task.sequence.start;
    const int64_t* own = (patch_.owns_keys ? bias.key_times : bias.query_times) + start;
    const int64_t* walked = (patch_.owns_keys ? bias.query_times : bias.key_times) + start;
    const int64_t times[4]{own[patch_.own_of(0)], own[patch_.own_of(2)],
                           walked[patch_.clamped(patch_.walked + lane())],
                           walked[patch_.clamped(patch_.walked + lane() + kWarpSize)]};
    scratch_.times[lane()] = QuickBuckets::as_double(times[2]);
    scratch_.times[lane() + kWarpSize] = QuickBuckets::as_double(times[3]);
    cuda::sync_warp();
    int any = QuickBuckets::takes(times[0] | times[1] | times[2] | times[3]) ? 0 : -1;
    FUSEGRAD_UNROLL
    for (int i = 0; i < 32; ++i) {
      buckets[i] = quick_.between(QuickBuckets::as_double(times[i / 2 % 2]),
                                  scratch_.times[patch_.lane.column(i)]);
      any |= buckets[i];
      // Or ptxas starts more loads at once than it has registers for.
      if (i % 16 == 15) cuda::sync_warp();
    }
    if (cuda::ballot(any < 0) == 0) return;
    // The search is long, so its loop is rolled, and keeps its results in memory.
    FUSEGRAD_UNROLL
    for (int first = 0; first < 32; first += 16) {
      FUSEGRAD_NO_UNROLL
      for (int i = 0; i < 16; ++i) {
        scratch_.buckets[i][lane()] =
            bias.buckets.between(own[patch_.own_of(i)], walked[patch_.walked_of(first + i)]);
      }
      FUSEGRAD_UNROLL
      for (int i = 0; i < 16; ++i) buckets[first + i] = scratch_.buckets[i][lane()];
    }
  }

  const Problem& problem_;
  const Patch& patch_;
  QuickBuckets quick_;
  Scratch& scratch_;
};

}  // namespace fusegrad::attention::hopper
