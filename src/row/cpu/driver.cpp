// Spreads a CPU plan over threads.
#include <algorithm>
#include <array>

#include "row/engine.h"

namespace fusegrad::row::cpu {
namespace {

void draw_rows(Isa isa, const Dropout& dropout, int64_t columns, int64_t begin, int64_t end) {
  with_isa(isa, [&](auto which) { draw_mask_rows<which>(dropout, columns, begin, end); });
}

template <class Real>
void sum_outputs(const StridedSum& sum, int64_t begin, std::span<double> totals) {
  for (int64_t term = 0; term < sum.terms; ++term) {
    const Real* in =
        static_cast<const Real*>(sum.in) + begin * sum.output_stride + term * sum.term_stride;
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += in[i * sum.output_stride];
  }
  for (const double total : totals) store_as(sum.dtype, sum.out, begin++, total);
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
  for_each_task(context, ceil_div(rows, step), [&](int64_t task) {
    draw_rows(isa, dropout, columns, task * step, std::min((task + 1) * step, rows));
  });
}

void sum(const Context& context, std::span<const StridedSum> sums) {
  constexpr int64_t kOutputsPerTask = 512;
  for (const StridedSum& sum : sums) {
    for_each_task(context, ceil_div(sum.outputs, kOutputsPerTask), [&](int64_t task) {
      const int64_t begin = task * kOutputsPerTask;
      std::array<double, kOutputsPerTask> buffer{};
      const auto totals = std::span(buffer).first(std::min(kOutputsPerTask, sum.outputs - begin));
      if (sum.dtype == DType::kFloat64) {
        sum_outputs<double>(sum, begin, totals);
      } else {
        sum_outputs<float>(sum, begin, totals);
      }
    });
  }
}

}  // namespace fusegrad::row::cpu
