// Spreads the CPU's tasks over threads.
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

#include "core/choices.h"
#include "fusegrad/norm.h"
#include "ops/attention/cpu/task.h"

namespace fusegrad::attention::cpu {
namespace {

struct alignas(64) Line {
  char bytes[64];
};

// Calls `take(index, run)` for each index, where `run` carries out a `Task`. Walks differ widely
// in length, so each thread takes the next index when it is free.
template <class Take>
void share_out(const Context& context, const Problem& problem, const Sweep& sweep, int64_t count,
               Take take) {
  const auto kernel = with_isa(chosen_isa(), [](auto isa) { return &run_task<isa>; });
  const int64_t bytes = scratch_size(problem, sweep) * size_of(accumulation_dtype(problem.dtype));
  std::atomic<int64_t> next = 0;
  for_each_task(context, count, [&](int64_t /*task*/) {
    if (next.load(std::memory_order_relaxed) >= count) return;
    const std::unique_ptr<Line[]> scratch(new Line[bytes / sizeof(Line) + 1]);
    for (int64_t index = next++; index < count; index = next++) {
      take(index, [&](const Task& task) { kernel(problem, sweep, task, scratch.get()); });
    }
  });
}

void zero_rows_of_no_sequence(const Problem& problem, const Rows& rows) {
  if (rows.data == nullptr) return;
  const int64_t bytes = size_of(problem.dtype);
  const auto zero = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin * problem.heads; i < end * problem.heads; ++i) {
      const int64_t place =
          i / problem.heads * rows.row_stride + i % problem.heads * rows.head_stride;
      std::memset(static_cast<char*>(rows.data) + place * bytes, 0, rows.width * bytes);
    }
  };
  zero(0, problem.sequences.first_row());
  zero(problem.sequences.end_row(), problem.sequences.rows);
}

void zero_rows_of_no_sequence(const Problem& problem, const Side& sums) {
  zero_rows_of_no_sequence(problem, sums.scoring);
  zero_rows_of_no_sequence(problem, sums.values);
}

}  // namespace

void run(const Context& context, const Problem& problem, const Sweep& sweep) {
  zero_rows_of_no_sequence(problem, sweep.sums);
  std::vector<std::pair<int64_t, int>> tiles;
  for (int64_t index = 0; index < problem.sequences.count; ++index) {
    const int count = ceil_div(problem.sequences.at(index).length, kOwnRows);
    for (int turn = 0; turn < count; ++turn) tiles.emplace_back(index, sweep.tile_at(turn, count));
  }
  share_out(context, problem, sweep, std::ssize(tiles), [&](int64_t index, const auto& run_tile) {
    run_tile({problem.sequences.at(tiles[index].first), tiles[index].second * kOwnRows});
  });
}

void run(const Context& context, const Problem& problem, const Sweep& sweep, const BiasPass& pass) {
  zero_rows_of_no_sequence(problem, sweep.sums);
  const int64_t tasks = pass.division.tasks();
  share_out(context, problem, sweep, tasks, [&](int64_t index, const auto& run_tile) {
    // Later queries see more keys.
    const Share share = pass.division.share(tasks - 1 - index);
    for_each_tile(problem.sequences, pass.division, share,
                  [&](const Sequence& sequence, int first) {
                    run_tile({sequence, first, &pass, share});
                  });
  });
}

}  // namespace fusegrad::attention::cpu
