// The backward kernel. A block keeps one tile of columns through many rows, so the parameter
// gradients stay in registers until it writes them once.
#pragma once

#include <cstdint>

#include "row/cuda/cursor.h"
#include "row/cuda/edge.h"
#include "row/cuda/forward.h"
#include "row/cuda/team.h"
#include "row/math.h"

namespace fusegrad::row::gpu {

// Only short runs are summed in float: double is slow to convert to, but bounds the error.
template <class Real, class Term>
FUSEGRAD_DEVICE Real sum_over_teams(Term term_of) {
  constexpr int kRun = 16;
  double total = 0;
  FUSEGRAD_NO_UNROLL
  for (int begin = 0; begin < cuda::threads_y(); begin += kRun) {
    Real run = 0;
    for (int team = begin; team < lesser(begin + kRun, cuda::threads_y()); ++team) {
      run += term_of(team);
    }
    total += run;
  }
  return static_cast<Real>(total);
}

// A parameter's gradient, with a row for each block of rows.
template <class T>
struct Partials {
  void* data;
  bool narrows;

  FUSEGRAD_DEVICE void store(int64_t index, Wide<T> total) const {
    if (sizeof(T) == 2 && narrows) {
      static_cast<T*>(data)[index] = narrow<T>(total);
    } else {
      static_cast<Wide<T>*>(data)[index] = total;
    }
  }
};

// Adds up the block's teams, in order, into its row of `partials`.
template <class Lane, class Real, int kPacks>
FUSEGRAD_DEVICE void write_partials(Partials<typename Lane::Element> partials,
                                    const Pack<Real> (&sums)[kPacks], const Norm& norm,
                                    const GpuGrid& grid, const Tile& tile) {
  if (partials.data == nullptr) return;
  const int64_t first = tile.row_block * norm.columns();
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
      const Real total = sum_over_teams<Real>(
          [&](int team) { return (shared + column)[static_cast<ptrdiff_t>(team * span)]; });
      partials.store(first + (tile.first_column + (pack * span + column)), total);
    }
    cuda::sync_block();
  }
}

// The same for rotated rows. Teams differ in their heads, so each first lays out its whole tile.
// A block of several teams has whole rows.
template <class Lane, int kPacks>
FUSEGRAD_DEVICE void write_rotated_partials(Partials<typename Lane::Element> partials,
                                            const Pack<float> (&sums)[kPacks],
                                            const Pack<float, kEdgeSides>& of_edge,
                                            const Norm& norm, const GpuGrid& grid,
                                            const Tile& tile) {
  if (partials.data == nullptr) return;
  const auto head_of = [&](int team) { return grid.skew.head_of(tile.first_row() + team); };
  const auto width = static_cast<int>(norm.width);
  const int span = round_up(tile.width, kPackSize);
  auto* shared = reinterpret_cast<float*>(cuda::shared_memory() + grid.scratch_offset);
  float* own = shared + static_cast<ptrdiff_t>(cuda::thread_y() * span);
  const auto rotated =
      RotatedTile::of(width, head_of(cuda::thread_y()), tile.first_column, tile.width);
  FUSEGRAD_UNROLL
  for (int pack = 0; pack < kPacks; ++pack) {
    const int column = Lane::start() + Lane::offset_of(pack);
    if (column >= rotated.aligned()) continue;
    Stored<float, kPackSize>::narrow(sums[pack]).store_run(0, own + column);
  }
  for (int side = 0; side < kEdgeSides; ++side) {
    const int index = index_in_edge();
    if (rotated.has(side, index)) own[rotated.column(side, index)] = of_edge[side];
  }
  cuda::sync_block();
  const auto first = static_cast<int>(tile.first_column);
  FUSEGRAD_NO_UNROLL
  for (int i = cuda::thread_y() * cuda::threads_x() + cuda::thread_x(); i < tile.width;
       i += cuda::threads_x() * cuda::threads_y()) {
    const int turned = first + i + head_of(0);
    const int column = turned < width ? turned : turned - width;
    const auto total = sum_over_teams<float>([&](int team) {
      const int place = column - head_of(team);
      return shared[team * span + (place < 0 ? place + width : place) - first];
    });
    partials.store(tile.row_block * norm.width + column, total);
  }
  cuda::sync_block();
}

template <class Real, class Program, class At, class Loaded>
FUSEGRAD_DEVICE void add_gradient_terms(GradientSums<Real>& sums, const Program& moved,
                                        const At& at, const Loaded& loaded,
                                        const SavedStatistics<Real>& saved) {
  // The weight is asked for before anything waits for the statistics.
  const auto g = moved.upstream(at, loaded) * weight_at(at);
  const auto d = at.live(saved.frame().distance(moved.source(at, loaded)));
  g.add_to(sums.g);
  g.add_products_to(sums.g_times_d, d);
  d.add_to(sums.d);
}

template <class Real>
FUSEGRAD_DEVICE GradientScaling<Real> gradient_scaling(const Norm& norm,
                                                       const SavedStatistics<Real>& saved,
                                                       const GradientSums<Real>& sums) {
  return GradientScaling<Real>::from(
      norm, saved.frame(), cuda::reciprocal_sqrt(saved.template padded_variance<Real>(norm)), sums);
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
  using Edge = EdgeOf<Lane, At>;
  typename Edge::Value d_weight_of_edge;
  typename Edge::Value d_bias_of_edge;

  // The plan gives each team rows of one head, so that each of its sums stays with one column.
  // Teams past the last row still join their warp's shuffles and their block's barriers.
  for (int64_t first_row = tile.first_row(); first_row < norm.rows;
       first_row += grid.row_blocks * cuda::threads_y()) {
    const Lane lane(norm, grid, tile, first_row + cuda::thread_y());
    const auto each_pack = [&](auto visit) { for_each_pack<kPacks, false>(norm, lane, visit); };
    const auto at_edge = [&](auto visit) {
      for_each_edge<1>(norm, lane, [&](int /*turn*/, const auto& at) { visit(at); });
    };
    const Program moved = lane.seek(program);

    LoadedBy<Program, At> loaded[kPacks];
    LoadedBy<Program, Edge> edge{};
    const bool live = lane.row < norm.rows;
    const int64_t index = lane.row * norm.groups + tile.group;
    each_pack([&](int pack, const At& at) { loaded[pack] = moved.load(at); });
    at_edge([&](const auto& at) { edge = moved.load(at); });
    const auto saved = SavedStatistics<Real>::of(norm, index, live);
    prefetch<kPacks>(moved, norm, lane, grid.prefetch_rows);

    GradientSums<Real> sums;
    if (grid.phase == Phase::kFinish) {
      FUSEGRAD_NO_UNROLL
      for (int i = cuda::thread_x(); live && i < grid.tiles; i += cuda::threads_x()) {
        sums += tile_sums[index * grid.tiles + i];
      }
    } else {
      const auto add = [&](const auto& at, auto& in) {
        add_gradient_terms(sums, moved, at, in, saved);
        forget_derived(in);
      };
      each_pack([&](int pack, const At& at) { add(at, loaded[pack]); });
      at_edge([&](const auto& at) { add(at, edge); });
    }
    team.sum(sums.g, sums.g_times_d, sums.d);
    if (grid.phase == Phase::kTileSums) {
      if (live && cuda::thread_x() == 0) tile_sums[index * grid.tiles + tile.index] = sums;
      continue;
    }

    const auto scaling = gradient_scaling(norm, saved, sums);
    each_pack([&](int pack, const At& at) {
      finish_backward(moved, at, loaded[pack], scaling, d_weight[pack], d_bias[pack]);
    });
    at_edge([&](const auto& at) {
      finish_backward(moved, at, edge, scaling, d_weight_of_edge, d_bias_of_edge);
    });
  }

  if (grid.phase == Phase::kTileSums) return;
  if (grid.weight_partials != nullptr || grid.bias_partials != nullptr) cuda::admit_next_kernel();
  // Finding the tile again is cheaper than a register held through the loop.
  uint32_t block = cuda::block_index();
  cuda::forget(block);
  const Tile same_tile(norm, grid, block);
  const Partials<typename At::T> of_weight{grid.weight_partials, grid.narrows_weight_partials};
  const Partials<typename At::T> of_bias{grid.bias_partials, grid.narrows_bias_partials};
  if constexpr (Lane::kRotates) {
    write_rotated_partials<Lane>(of_weight, d_weight, d_weight_of_edge, norm, grid, same_tile);
    write_rotated_partials<Lane>(of_bias, d_bias, d_bias_of_edge, norm, grid, same_tile);
  } else {
    write_partials<Lane>(of_weight, d_weight, norm, grid, same_tile);
    write_partials<Lane>(of_bias, d_bias, norm, grid, same_tile);
  }
}

}  // namespace fusegrad::row::gpu
