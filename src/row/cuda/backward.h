// The backward kernel. A block keeps one tile of columns through many rows, so the parameter
// gradients stay in registers until it writes them once.
#pragma once

#include <cstdint>

#include "row/cuda/cursor.h"
#include "row/cuda/forward.h"
#include "row/cuda/team.h"
#include "row/math.h"

namespace fusegrad::row::gpu {

// Only short runs are summed in float: double is slow to convert to, but bounds the error.
template <class Real>
FUSEGRAD_DEVICE Real sum_over_teams(const Real* first, int stride) {
  constexpr int kRun = 16;
  double total = 0;
  FUSEGRAD_NO_UNROLL
  for (int begin = 0; begin < cuda::threads_y(); begin += kRun) {
    Real run = 0;
    for (int team = begin; team < lesser(begin + kRun, cuda::threads_y()); ++team) {
      run += first[static_cast<ptrdiff_t>(team * stride)];
    }
    total += run;
  }
  return static_cast<Real>(total);
}

// Adds up the block's teams, in order, into its row of `partials`.
template <class Lane, class Real, int kPacks>
FUSEGRAD_DEVICE void write_partials(void* partials, bool narrows, const Pack<Real> (&sums)[kPacks],
                                    const Norm& norm, const GpuGrid& grid, const Tile& tile) {
  if (partials == nullptr) return;
  using T = typename Lane::Element;
  const int64_t first = tile.row_block * norm.columns();
  const int head = Lane::kRotates ? grid.skew.head_of(tile.first_row(grid.skew.period())) : 0;
  auto* shared = reinterpret_cast<Real*>(cuda::shared_memory() + grid.scratch_offset);
  const int lanes = cuda::threads_x();
  const int span = lanes * kPackSize;
  FUSEGRAD_UNROLL
  for (int pack = 0; pack < kPacks; ++pack) {
    const auto stored = Stored<Real, Lane::kAccess>::narrow(sums[pack]);
    for (int run = 0; run < kPackSize / Lane::kAccess; ++run) {
      stored.store_run(run,
                       shared + (cuda::thread_y() * span + Lane::start() + run * Lane::step()));
    }
    cuda::sync_block();
    const int live = lesser(span, tile.width - pack * span);
    FUSEGRAD_NO_UNROLL
    for (int column = cuda::thread_y() * lanes + cuda::thread_x(); column < live;
         column += lanes * cuda::threads_y()) {
      const Real total = sum_over_teams(shared + column, span);
      const int64_t turned = tile.first_column + (pack * span + column + head);
      const int64_t index =
          first + turned - (Lane::kRotates && turned >= norm.width ? norm.width : 0);
      if (sizeof(T) == 2 && narrows) {
        static_cast<T*>(partials)[index] = narrow<T>(total);
      } else {
        static_cast<Real*>(partials)[index] = total;
      }
    }
    cuda::sync_block();
  }
}

template <class Program, class Lane, int kPacks, int kThreads>
FUSEGRAD_KERNEL(kThreads)
backward_resident(FUSEGRAD_CONSTANT Program program, FUSEGRAD_CONSTANT Norm norm,
                  FUSEGRAD_CONSTANT GpuGrid grid) {
  using At = Cursor<Lane, false>;
  using Real = typename At::Real;
  using Value = typename At::Value;
  cuda::await_earlier_kernels();
  const Tile tile(norm, grid);
  Team<Real> team(grid, tile.index);
  auto* tile_sums = static_cast<GradientSums<Real>*>(grid.tile_sums);
  Value d_weight[kPacks];
  Value d_bias[kPacks];

  // A block's rows all have one head, so that each of its sums stays with one column.
  const int period = Lane::kRotates ? grid.skew.period() : 1;
  // Teams past the last row still join their warp's shuffles and their block's barriers.
  for (int64_t first_row = tile.first_row(period); first_row < norm.rows;
       first_row += grid.row_blocks * cuda::threads_y()) {
    const Lane lane(norm, grid, tile, first_row + (cuda::thread_y() * period));
    const auto each_pack = [&](auto visit) { for_each_pack<kPacks, false>(norm, lane, visit); };
    const Program moved = lane.seek(program);

    LoadedBy<Program, At> loaded[kPacks];
    const bool live = lane.row < norm.rows;
    const int64_t index = lane.row * norm.groups + tile.group;
    SavedStatistics<Real> saved;
    load_packs<kPacks, false>(moved, norm, lane, loaded, [&] {
      saved = SavedStatistics<Real>::of(norm, index, live);
      prefetch<kPacks>(moved, norm, lane, grid.prefetch_rows);
    });

    GradientSums<Real> sums;
    if (grid.phase == Phase::kFinish) {
      FUSEGRAD_NO_UNROLL
      for (int i = cuda::thread_x(); live && i < grid.tiles; i += cuda::threads_x()) {
        sums += tile_sums[index * grid.tiles + i];
      }
    } else {
      each_pack([&](int pack, const At& at) {
        // The weight is asked for before anything waits for the statistics.
        const Value g = moved.upstream(at, loaded[pack]) * weight_at(at);
        const Value d = at.live(saved.frame().distance(moved.source(at, loaded[pack])));
        g.add_to(sums.g);
        g.add_products_to(sums.g_times_d, d);
        d.add_to(sums.d);
        forget_derived(loaded[pack]);
      });
    }
    team.sum(sums.g, sums.g_times_d, sums.d);
    if (grid.phase == Phase::kTileSums) {
      if (live && cuda::thread_x() == 0) tile_sums[index * grid.tiles + tile.index] = sums;
      continue;
    }

    const auto scaling = GradientScaling<Real>::from(
        norm, saved.frame(), cuda::reciprocal_sqrt(saved.template padded_variance<Real>(norm)),
        sums);
    each_pack([&](int pack, const At& at) {
      finish_backward(moved, at, loaded[pack], scaling, d_weight[pack], d_bias[pack]);
    });
  }

  if (grid.phase == Phase::kTileSums) return;
  if (grid.weight_partials != nullptr || grid.bias_partials != nullptr) cuda::admit_next_kernel();
  // Finding the tile again is cheaper than a register held through the loop.
  uint32_t block = cuda::block_index();
  cuda::forget(block);
  const Tile same_tile(norm, grid, block);
  write_partials<Lane>(grid.weight_partials, grid.narrows_weight_partials, d_weight, norm, grid,
                       same_tile);
  write_partials<Lane>(grid.bias_partials, grid.narrows_bias_partials, d_bias, norm, grid,
                       same_tile);
}

}  // namespace fusegrad::row::gpu
