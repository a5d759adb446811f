// Spreads a CPU plan over threads.
#include <algorithm>

#include "row/engine.h"

namespace fusegrad::row::cpu {
namespace {

void draw_rows(Isa isa, const Dropout& dropout, int64_t columns, int64_t begin, int64_t end) {
  with_isa(isa, [&](auto which) { draw_mask_rows<which>(dropout, columns, begin, end); });
}

}  // namespace

void run(const Context& context, Kernel kernel, const void* program, const Norm& norm,
         const CpuPlan& plan, bool backward) {
  const bool draws = !backward && norm.dropout.mask != nullptr;
  const int64_t mask_columns = norm.dropout.parts * norm.columns();
  Grid grid = plan.grid;
  const auto run_phase = [&](Phase phase) {
    grid.phase = phase;
    for_each_task(context, grid.row_blocks * grid.tiles, [&](int64_t index) {
      const int64_t block = index / grid.tiles;
      const int64_t begin = block * plan.rows_per_block;
      const int64_t end = std::min(begin + plan.rows_per_block, norm.rows);
      if (draws && phase == Phase::kWhole) {
        draw_rows(plan.isa, norm.dropout, mask_columns, begin, end);
      }
      kernel(program, norm, grid, {block, begin, end, static_cast<int>(index % grid.tiles)});
    });
  };
  if (plan.storage != Storage::kSplit) return run_phase(Phase::kWhole);
  if (draws) draw_mask(context, plan.isa, norm.dropout, norm.rows, mask_columns);
  run_phase(Phase::kTileSums);
  run_phase(Phase::kFinish);
}

void draw_mask(const Context& context, Isa isa, const Dropout& dropout, int64_t rows,
               int64_t columns) {
  constexpr int64_t kColumnsPerTask = 1 << 17;
  const int64_t step = ceil_div(kColumnsPerTask, std::max<int64_t>(columns, 1));
  for_each_range(context, rows, step,
                 [&](int64_t begin, int64_t end) { draw_rows(isa, dropout, columns, begin, end); });
}

}  // namespace fusegrad::row::cpu
