#include <algorithm>

#include "row/plan.h"

namespace fusegrad::row {
namespace {

// Below this a task costs less than waking a thread for it.
constexpr int64_t kMinTaskElements = 16384;
// Enough to keep a large machine's cores evenly loaded.
constexpr int64_t kWantedTasks = 128;
// A block sums its rows' parameter gradients in the accumulation type, and blocks are summed in
// double. So this bounds the error, however many rows there are.
constexpr int64_t kMaxBlockRows = 128;
// A block's partial gradients cost as much to write and sum as a few of its rows.
constexpr int64_t kMinBackwardBlockRows = 16;
// Splitting reads a row from memory twice, which pays only when whole rows would idle most cores.
constexpr int64_t kFewBlocks = 8;
constexpr int64_t kTileWidth = 32768;
// A tile starts on a whole vector of any instruction set.
constexpr int64_t kTileAlignment = 16;

}  // namespace

CpuPlan plan_for_cpu(const Problem& problem, Isa best, const Preferences& preferences) {
  CpuPlan plan;
  plan.isa = std::min(best, preferences.isa.value_or(best));

  const int64_t columns = std::max<int64_t>(problem.groups * problem.width, 1);
  const int64_t fewest_rows =
      std::max(ceil_div(kMinTaskElements, columns), problem.backward ? kMinBackwardBlockRows : 1);
  plan.rows_per_block =
      std::min(kMaxBlockRows, preferences.row_blocks > 0
                                  ? ceil_div<int64_t>(problem.rows + 1, preferences.row_blocks)
                                  : std::max(fewest_rows, problem.rows / kWantedTasks));
  plan.grid.row_blocks = ceil_div(problem.rows, plan.rows_per_block);

  const bool split = preferences.storage
                         ? preferences.storage == Storage::kSplit && problem.width > 0
                         : plan.grid.row_blocks < kFewBlocks && problem.width >= 4 * kTileWidth;
  plan.grid.tile_width = problem.width;
  if (split) {
    const int64_t tiles = preferences.tiles > 0
                              ? preferences.tiles
                              : std::min(ceil_div(problem.width, kTileWidth), kWantedTasks);
    plan.storage = Storage::kSplit;
    plan.grid.tile_width = round_up(ceil_div(problem.width, tiles), kTileAlignment);
    plan.grid.tiles = static_cast<int>(ceil_div(problem.width, plan.grid.tile_width));
  }
  return plan;
}

}  // namespace fusegrad::row
