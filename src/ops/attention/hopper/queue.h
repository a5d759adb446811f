// The tasks of a block, which stays on its multiprocessor for the whole launch. No result depends
// on which block takes a task.
#pragma once

#include "ops/attention/hopper/pipeline.h"

namespace fusegrad::attention::hopper {

using gpu::Task;

// A whole warp calls these. `next` gives an idle task when there are no more.

// Takes the schedule's tasks in order, whenever the block is ready for one.
class DrawnTasks {
 public:
  FUSEGRAD_DEVICE explicit DrawnTasks(const Arguments& arguments) : arguments_(arguments) {}

  FUSEGRAD_DEVICE Task next() {
    while (true) {
      const uint32_t number = is_first_ ? cuda::block_index() : draw();
      is_first_ = false;
      if (number >= arguments_.schedule.tasks) return {};
      const Task task = task_at(arguments_.problem, arguments_.schedule, number);
      if (!task.is_idle()) return task;
    }
  }

 private:
  [[nodiscard]] FUSEGRAD_DEVICE uint32_t draw() const {
    if (arguments_.drawn == nullptr) return UINT32_MAX;
    const bool leads = cuda::thread_x() % kWarpSize == 0;
    return arguments_.blocks + cuda::shuffle_from(leads ? cuda::increment(arguments_.drawn) : 0, 0);
  }

  const Arguments& arguments_;
  bool is_first_ = true;
};

// Lays all tasks end to end by their cost, and takes those that start in the block's part of that
// line. Short tasks would be over before an atomic had come back.
class SharedTasks {
 public:
  FUSEGRAD_DEVICE explicit SharedTasks(const Arguments& arguments) : arguments_(arguments) {}

  FUSEGRAD_DEVICE void find_start() {
    // Each round narrows the sequences that the share may start in to one lane's.
    int begin = -1;
    for (auto count = static_cast<int>(all().count); begin < 0 || count > 1;) {
      const int step = ceil_div(count, kWarpSize);
      const int first = lesser(lane() * step, count);
      const int through = with_earlier_lanes(cost_of(index_ + first, lesser(step, count - first)));
      if (begin < 0) {
        const int each = ceil_div(cuda::shuffle_from(through, kWarpSize - 1), arguments_.blocks);
        begin = static_cast<int>(cuda::block_index()) * each;
        left_ = each;
      }
      const int passed = cuda::count_bits(cuda::ballot(through <= begin));
      if (passed == kWarpSize) {
        left_ = 0;
        return;
      }
      if (passed > 0) begin -= cuda::shuffle_from(through, passed - 1);
      index_ += passed * step;
      count = lesser(step, count - passed * step);
    }
    const int cost = cost_of_task(all().at(index_).length);
    number_ = ceil_div(begin, cost);
    left_ -= number_ * cost - begin;
  }

  FUSEGRAD_DEVICE Task next() {
    for (; left_ > 0 && index_ < all().count; ++index_, number_ = 0) {
      const Sequence sequence = all().at(index_);
      if (number_ >= tasks_of(sequence.length)) continue;
      left_ -= cost_of_task(sequence.length);
      const auto number = static_cast<uint32_t>(number_++);
      const int parts_log2 = arguments_.schedule.parts - 1;
      const auto heads = static_cast<uint32_t>(arguments_.problem.heads);
      return {sequence, static_cast<int>((number >> parts_log2) % heads),
              static_cast<int>(number & parts_log2),
              static_cast<int>((number >> parts_log2) / heads)};
    }
    return {};
  }

 private:
  static FUSEGRAD_DEVICE int with_earlier_lanes(int value) {
    FUSEGRAD_UNROLL
    for (int back = 1; back < kWarpSize; back *= 2) {
      const int earlier = cuda::shuffle_from(value, lane() - back);
      if (lane() >= back) value += earlier;
    }
    return value;
  }

  // In half steps: its start and its end, and a walk over half the sequence.
  static FUSEGRAD_DEVICE int cost_of_task(int length) { return 3 + ceil_div(length, kTile); }

  [[nodiscard]] FUSEGRAD_DEVICE const Sequences& all() const {
    return arguments_.problem.sequences;
  }

  [[nodiscard]] FUSEGRAD_DEVICE int tasks_of(int length) const {
    const gpu::Schedule& schedule = arguments_.schedule;
    return schedule.tiles_of(length) * arguments_.problem.heads * schedule.parts;
  }

  [[nodiscard]] FUSEGRAD_DEVICE int cost_of(int first, int count) const {
    int cost = 0;
    FUSEGRAD_UNROLL_BY(4)
    for (int index = first; index < first + count; ++index) {
      const int length = all().at(index).length;
      cost += tasks_of(length) * cost_of_task(length);
    }
    return cost;
  }

  const Arguments& arguments_;
  // Of the next task: its sequence, and its place among that sequence's.
  int index_ = 0;
  int number_ = 0;
  int left_ = 0;
};

class Tasks {
 public:
  FUSEGRAD_DEVICE explicit Tasks(const Arguments& arguments)
      : draws_(arguments.plan.draws_tasks), drawn_(arguments), shared_(arguments) {
    if (!draws_) shared_.find_start();
  }

  FUSEGRAD_DEVICE Task next() { return draws_ ? drawn_.next() : shared_.next(); }

 private:
  bool draws_;
  DrawnTasks drawn_;
  SharedTasks shared_;
};

}  // namespace fusegrad::attention::hopper
