// The one warp that finds a block's tasks and keeps TMA filling its rings. It runs ahead across
// tasks, and decides all that it can, so that the warpgroups only multiply.
#pragma once

#include "ops/attention/hopper/pipeline.h"

namespace fusegrad::attention::hopper {

using gpu::Task;

template <class T, Variant kVariant, bool kUsesTma>
class Loader {
 public:
  FUSEGRAD_DEVICE explicit Loader(const Arguments& arguments)
      : arguments_(arguments), plan_(arguments.plan), pipeline_(plan_) {}

  FUSEGRAD_DEVICE void run() {
    Control& control = pipeline_.control();
    for (int count = 0;; ++count, owning_.advance(plan_.own_stages)) {
      const Task task = next_task(count == 0);
      const int slot = count & (Control::kBriefings - 1);
      cuda::MBarrier& filled = control.own.claim(owning_);
      if (task.is_idle()) {
        if (lane() == 0) control.briefings[slot].part = Briefing::kNoTask;
        if constexpr (kVariant.reads_pairs) filled.arrive();
        filled.arrive();
        if constexpr (!kUsesTma) {
          filled.arrive();
          post({});
        }
        return;
      }
      // One half of the rows has the longer walk, so the warpgroups take it in turns.
      const int swaps = count + (arguments_.sweeps[task.part].owns_keys ? 1 : 0);
      load_task(task, swaps & (plan_.groups - 1), slot, filled);
    }
  }

 private:
  using Memory = Pipeline<T, kVariant>;

  // The 64 rows from `first` on.
  struct Source {
    const Task& task;
    const cuda::TileOrigin& origin;
    int first;
  };

  // Half of the lanes speak for each warpgroup, and each judges a tile.
  static constexpr int kJudges = kWarpSize / kMostGroups;
  static FUSEGRAD_DEVICE int group() { return lane() / kJudges; }

  // An idle one when there are no more. No result depends on which block takes a task.
  [[nodiscard]] FUSEGRAD_DEVICE Task next_task(bool is_first) const {
    for (;; is_first = false) {
      const uint32_t number = is_first ? cuda::block_index() : draw();
      if (number >= arguments_.schedule.tasks) return {};
      const Task task = task_at(arguments_.problem, arguments_.schedule, number);
      if (!task.is_idle()) return task;
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE uint32_t draw() const {
    cuda::await_earlier_kernels();
    return arguments_.blocks + uniform(lane() == 0 ? cuda::increment(arguments_.drawn) : 0);
  }

  [[nodiscard]] FUSEGRAD_DEVICE const Bias& bias() const { return arguments_.problem.bias; }

  FUSEGRAD_DEVICE void load_task(const Task& task, int swaps, int slot, cuda::MBarrier& filled) {
    const Sweep& sweep = arguments_.sweeps[task.part];
    const int length = task.sequence.length;
    const int first = task.first_row(sweep, arguments_.schedule);
    const int present = lesser(ceil_div(length - first, kTile), plan_.groups);
    const cuda::TileOrigin origin = origin_of(task);
    const int own_first = group() < plan_.groups ? first + (group() ^ swaps) * kTile : length;
    const Mask mask = arguments_.problem.mask_of(task.sequence);
    if constexpr (kVariant.reads_pairs) {
      pipeline_.tables().of_tasks[slot].load(bias(), task, sweep.owns_keys, first & -kTaskRows);
      filled.arrive_after_copies();
    }
    Briefing& briefing = pipeline_.control().briefings[slot];
    if (lane() % kJudges == 0) briefing.firsts[group()] = own_first;
    if (lane() == 0) {
      briefing.mask = mask;
      briefing.sequence = task.sequence;
      briefing.head = task.head;
      briefing.part = task.part;
    }
    announce(filled, present * Memory::kOwnTiles);
    const SideMaps& maps = arguments_.sides[task.part];
    FUSEGRAD_NO_UNROLL
    for (int half = 0; half < present; ++half) {
      cuda::Tile* own = pipeline_.own(owning_.stage, half ^ swaps);
      const Source source{task, origin, first + half * kTile};
      const bool is_last = half == present - 1;
      load(maps.scoring, sweep.own.scoring, source, own, filled,
           is_last && !kVariant.differentiates);
      if constexpr (kVariant.differentiates) {
        load(maps.values, sweep.own.values, source, own + Memory::kTiles, filled, is_last);
      }
    }
    load_steps(task, mask, first & -kTaskRows, own_first, origin);
  }

  FUSEGRAD_DEVICE void load_steps(const Task& task, const Mask& mask, int span, int own,
                                  const cuda::TileOrigin& origin) {
    const bool owns_keys = arguments_.sweeps[task.part].owns_keys;
    const int length = task.sequence.length;
    const Reach any = mask.of_any(owns_keys, own, kTile);
    const Reach all = mask.of_all(owns_keys, own, kTile);
    const Reach::Run hull = any.hull();
    const int end = -cuda::least_in_warp(-hull.end);
    for (int first = cuda::least_in_warp(hull.begin) & -kTile; first < end;
         first += kJudges * kTile) {
      const int walked = first + lane() % kJudges * kTile;
      // Rows past the end are zeros. They add nothing, unless a bias makes their scores infinite.
      const int needed = kVariant.reads_pairs ? kTile : lesser(kTile, length - walked);
      const bool is_cut = kVariant.reads_pairs && own + kTile > length;
      const Step step{walked |
                      flag_if(Step::kSkipped, walked + kTile <= hull.begin, walked >= hull.end) |
                      (is_cut ? 0 : flag_if(Step::kWhole, all.has_run_over(walked, needed))) |
                      (flag_if(Step::kBanded, mask.are_ordinary(own, kTile)) &
                       flag_if(Step::kBanded, mask.are_ordinary(walked, kTile))) |
                      flag_if(Step::kShort, walked + kTile / 2 >= length) |
                      flag_if(Step::kEndsWalk, walked + kTile >= hull.end) |
                      flag_if(Step::kEndsTask, walked + kTile >= end)};
      const uint32_t votes = cuda::ballot(any.touches(walked, kTile));
      for (uint32_t left = (votes | votes >> kJudges) % (1U << kJudges); left != 0;
           left &= left - 1) {
        const int judge = cuda::count_bits(~left & (left - 1));
        load_step(task, span, origin, first + judge * kTile, step);
      }
    }
  }

  static FUSEGRAD_DEVICE int flag_if(int flag, bool first, bool second = false) {
    return (first ? flag : 0) | (second ? flag : 0);
  }

  FUSEGRAD_DEVICE void load_step(const Task& task, int span, const cuda::TileOrigin& origin,
                                 int walked, Step judged) {
    Control& control = pipeline_.control();
    const SideMaps& maps = arguments_.sides[1 - task.part];
    cuda::MBarrier& scoring = control.scoring.claim(filling_);
    if constexpr (kVariant.reads_pairs) {
      const bool owns_keys = arguments_.sweeps[task.part].owns_keys;
      pipeline_.tables().of_steps[filling_.stage].load(bias(), task, owns_keys, span, walked);
      scoring.arrive_after_copies();
    }
    if (judged.first() == walked) control.steps[filling_.stage][group()] = judged;
    const Side& rows = arguments_.sweeps[task.part].walked;
    const Source source{task, origin, walked};
    announce(scoring, Memory::kTiles);
    load(maps.scoring, rows.scoring, source, pipeline_.scoring(filling_.stage), scoring);
    cuda::MBarrier& values = control.values.claim(filling_);
    announce(values, Memory::kTiles);
    load(maps.values, rows.values, source, pipeline_.values(filling_.stage), values);
    filling_.advance(plan_.stages);
  }

  // Of the sequence's first row.
  [[nodiscard]] FUSEGRAD_DEVICE cuda::TileOrigin origin_of(const Task& task) const {
    const Sequence& sequence = task.sequence;
    if (!arguments_.problem.sequences.is_jagged()) {
      return {{0, 0, task.head, static_cast<int>(sequence.index), 0}};
    }
    const auto end = static_cast<int>(sequence.start + sequence.length);
    return {{0, kWindow - sequence.length, task.head, end, kWindow}};
  }

  static FUSEGRAD_DEVICE void announce(cuda::MBarrier& filled, int tiles) {
    filled.arrive_expecting(kUsesTma && lane() == 0 ? tiles : 0);
  }

  // `is_last` if no further load of this round ends on `barrier`.
  FUSEGRAD_DEVICE void load(const cuda::TileMap& map, const Rows& rows, const Source& source,
                            cuda::Tile* to, cuda::MBarrier& barrier, bool is_last = true) {
    if constexpr (kUsesTma) {
      if (!cuda::elect_one()) return;
      cuda::TileOrigin origin = source.origin;
      origin.along[1] += source.first;
      FUSEGRAD_UNROLL
      for (int i = 0; i < Memory::kTiles; ++i, origin.along[0] += 128 / sizeof(T)) {
        cuda::tma_load(to + i, map, origin, barrier);
      }
    } else {
      const Sequence& sequence = source.task.sequence;
      post({reinterpret_cast<const char*>(rows.at<T>(sequence, source.first, source.task.head)),
            rows.row_stride * int64_t{sizeof(T)}, is_last ? &barrier : nullptr,
            static_cast<int>(reinterpret_cast<unsigned char*>(to) - cuda::shared_memory()),
            rows.width * int{sizeof(T)}, lesser(sequence.length - source.first, kTile)});
    }
  }

  FUSEGRAD_DEVICE void post(const Copy& copy) {
    CopyQueue& copies = pipeline_.control().copies;
    cuda::MBarrier& posted = copies.ring.claim(posting_);
    if (lane() == 0) copies.posted[posting_.stage] = copy;
    posted.arrive();
    posting_.advance(CopyQueue::kStages);
  }

  const Arguments& arguments_;
  const Plan& plan_;
  Memory pipeline_;
  Turn owning_;
  Turn filling_;
  Turn posting_;
};

}  // namespace fusegrad::attention::hopper
