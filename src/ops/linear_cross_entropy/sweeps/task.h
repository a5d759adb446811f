// What the two kernels share. A task owns some rows of one operand and walks the other in steps. A
// pass turns each step's dots into weights, by which the walked rows are then summed.
#pragma once

#include "core/alignment.h"
#include "core/cuda/tile_stores.h"
#include "ops/linear_cross_entropy/sweeps/head_gradient.h"
#include "ops/linear_cross_entropy/sweeps/summary.h"
#include "ops/linear_cross_entropy/tiling.h"

namespace fusegrad::cross_entropy::sweeps {

// An operand of the logits.
struct Side {
  const void* data;
  int64_t stride;
  Extent rows;

  static Side of(const Logits& logits, bool is_weight) {
    if (is_weight) return {logits.weight, logits.weight_stride, {static_cast<int>(logits.classes)}};
    return {logits.x, logits.x_stride, {static_cast<int>(logits.rows), logits.count}};
  }
};

// A kernel's work, and where its results go.
template <class Pass>
struct Job {
  Pass pass;
  Tiling tiling;
  Results results;
  Results pieces;

  // Of the 64 rows from `first` on, which lie `offset` into their task's tile. `rows` remain.
  template <class T, int kCount>
  FUSEGRAD_DEVICE void store(int piece, int first, int offset, int rows,
                             const float (&sums)[kCount], const RowFloats (&floats)[2]) const {
    const bool is_whole = piece == Task::kWhole;
    const Results& to = is_whole ? results : pieces;
    const int64_t place = is_whole ? first : piece * tiling.tile_rows + offset;
    const int columns = is_whole ? tiling.columns : tiling.tile_columns;
    for (int half = 0; half < 2 && to.totals != nullptr; ++half) {
      const int row = cuda::product_row(2 * half);
      if (row >= rows || cuda::product_column(0) != 0) continue;
      to.totals[place + row] = floats[half].total;
      if constexpr (!Pass::kOwnsClasses) to.tops[place + row] = floats[half].top;
    }
    if (to.sums == nullptr) return;
    const auto store_as = [&](auto* data) {
      const bool has_aligned_pairs = columns % 2 == 0 && is_aligned(data, 2 * sizeof(*data));
      cuda::store_window(data + place * to.stride, {rows, columns, to.stride, 1, has_aligned_pairs},
                         sums);
    };
    if constexpr (Pass::kOwnsClasses && sizeof(T) == 2) {
      if (to.dtype != DType::kFloat32) return store_as(static_cast<T*>(to.sums));
    }
    store_as(static_cast<float*>(to.sums));
  }
};

// What a kernel takes at once.
struct Blocks {
  int tile_rows;
  int tile_columns;
  int step_rows;
  int count;
};

// Calls `launch(job, own, walked)`, and merges its pieces.
template <class Pass, class Launch>
void run_job(const Context& context, const Logits& logits, const Pass& pass, const Results& results,
             const Blocks& blocks, Launch launch) {
  const Side own = Side::of(logits, Pass::kOwnsClasses);
  const Side walked = Side::of(logits, !Pass::kOwnsClasses);
  const Tiling tiling{.rows = own.rows,
                      .columns = static_cast<int>(logits.width),
                      .terms = walked.rows,
                      .tile_rows = blocks.tile_rows,
                      .tile_columns = blocks.tile_columns,
                      .step_terms = blocks.step_rows,
                      .workers = blocks.count,
                      .task_cost = 256 / blocks.step_rows};
  Workspace workspace(context);
  const Results pieces = pieces_for(workspace, tiling, results);
  launch(Job<Pass>{pass, tiling, results, pieces}, own, walked);
  merge(context, tiling, pieces, results);
}

// Each is built for both passes.
template <class Pass>
void sweep_by_wgmma(const Context& context, const Logits& logits, const Pass& pass,
                    const Results& results);
template <class Pass>
void sweep_by_mma(const Context& context, const Logits& logits, const Pass& pass,
                  const Results& results);

}  // namespace fusegrad::cross_entropy::sweeps
