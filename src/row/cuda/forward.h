// The forward kernels: one for rows that registers hold, one that loops along longer rows.
#pragma once

#include <cstdint>
#include <utility>

#include "row/cuda/cursor.h"
#include "row/cuda/team.h"
#include "row/math.h"

namespace fusegrad::row::gpu {

template <class Program, class At>
using LoadedBy = decltype(std::declval<Program>().load(std::declval<At>()));

template <class Program, class At>
using KeptBy = decltype(std::declval<Program>().prepare(std::declval<At>(),
                                                        std::declval<LoadedBy<Program, At>>()));

// Draws every mask byte that the tile touches. Where two tiles share a byte, both write it whole.
template <bool kShares, class Lane>
FUSEGRAD_DEVICE void draw_tile_mask(const Norm& norm, const GpuGrid& grid, const Tile& tile,
                                    const Lane& lane) {
  if (Lane::kAccess == 8 || grid.mask != MaskAccess::kDrawFirst) return;
  if (lane.row < norm.rows && tile.width > 0) {
    int64_t first_bit = tile.first_column;
    FUSEGRAD_NO_UNROLL
    for (int part = 0;; first_bit += norm.columns()) {
      const uint32_t bytes = ((static_cast<uint32_t>(first_bit) & 7) + tile.width + 7) / 8;
      FUSEGRAD_NO_UNROLL
      for (uint32_t i = cuda::thread_x(); i < bytes; i += cuda::threads_x()) {
        const int64_t byte = (first_bit >> 3) + i;
        const uint8_t bits = draw_live_byte(norm.dropout, lane.seed, lane.row, byte);
        lane.mask_row[byte] = bits;
        if constexpr (kShares) lane.drawn[drawn_index(static_cast<int>(i), part)] = bits;
      }
      if (++part == norm.dropout.parts) break;
    }
  }
  Team<Wide<typename Lane::Element>>::sync();
}

template <class T, class Program, class Real>
FUSEGRAD_DEVICE Scaling<Real> conclude(const Program& program, const Norm& norm, const Tile& tile,
                                       int64_t row, const Moments<Real>& moments) {
  if constexpr (Program::kOwnScaling) {
    return program.template scaling<T>(lesser(row, norm.rows - 1), moments);
  }
  const Real variance = moments.squares * norm.inverse_width.as<Real>();
  if (cuda::thread_x() == 0 && tile.index == 0 && row < norm.rows) {
    if constexpr (Program::kOnlyMoments) {
      program.sink.template record<T>(row, moments);
    } else {
      // A row of no columns has the variance NaN, and its mean follows.
      const Real mean = norm.width == 0 ? variance : moments.pivot + moments.offset;
      save_statistics(norm, row * norm.groups + tile.group, mean, variance);
    }
  }
  return Scaling<Real>::around(moments.pivot, moments.offset,
                               cuda::reciprocal_sqrt(variance + norm.eps.as<Real>()));
}

// With this many packs a thread, registers hold the row as it is stored rather than widened.
inline constexpr int kPacksOfWideRows = 4;

template <class Program, class Lane, int kPacks, int kThreads>
FUSEGRAD_KERNEL(kThreads)
forward_resident(FUSEGRAD_CONSTANT Program program, FUSEGRAD_CONSTANT Norm norm,
                 FUSEGRAD_CONSTANT GpuGrid grid) {
  using At = Cursor<Lane, true>;
  using Real = typename At::Real;
  cuda::await_earlier_kernels();
  const Tile tile(norm, grid);
  Team<Real> team(grid, tile.index);
  // A team past the last row still joins its warp's shuffles and its block's barriers.
  Lane lane(norm, grid, tile, tile.first_row() + cuda::thread_y(), norm.dropout.read_seed());
  const int drawn_bytes = drawn_bytes_of_team(kPacks * cuda::threads_x());
  lane.drawn = cuda::shared_memory() + (grid.scratch_offset + cuda::thread_y() * drawn_bytes);
  const auto each_pack = [&](auto visit) { for_each_pack<kPacks, true>(norm, lane, visit); };
  const Program moved = lane.seek(program);

  LoadedBy<Program, At> loaded[kPacks];
  load_packs<kPacks, true>(moved, norm, lane, loaded,
                           [&] { prefetch<kPacks>(moved, norm, lane, grid.prefetch_rows); });
  draw_tile_mask<true>(norm, grid, tile, lane);

  KeptBy<Program, At> kept[kPacks];
  each_pack([&](int pack, const At& at) { kept[pack] = moved.prepare(at, loaded[pack]); });
  typename At::Value values[kPacks];
  Real pivot = 0;
  each_pack([&](int pack, const At& at) {
    values[pack] = moved.source(at, kept[pack]);
    values[pack].add_to(pivot);
  });
  // Each block of a cluster has a pivot of its own, so that they need to meet only once.
  const auto count = static_cast<Real>(tile.width);
  const Real inverse_count =
      grid.clustered ? cuda::reciprocal(count < 1 ? 1 : count) : norm.inverse_width.as<Real>();
  if (norm.centered) team.sum_in_block(pivot);
  pivot = norm.centered ? pivot * inverse_count : 0;

  constexpr bool kWidensAgain = kPacks >= kPacksOfWideRows;
  const auto widen_again = [&](int pack, const At& at) {
    forget_derived(kept[pack]);
    return moved.source(at, kept[pack]);
  };
  Real distances = 0;
  Real squares = 0;
  each_pack([&](int pack, const At& at) {
    values[pack] = at.live((kWidensAgain ? widen_again(pack, at) : values[pack]) - pivot);
    values[pack].add_to(distances);
    values[pack].add_products_to(squares, values[pack]);
  });
  team.sum_in_block(distances, squares);

  const auto moments = team.merge_blocks(
      Moments<Real>::around(pivot, count, inverse_count, distances, squares, norm.centered),
      norm.centered);
  const auto scaling = conclude<typename At::T>(program, norm, tile, lane.row, moments);
  each_pack([&](int pack, const At& at) {
    if constexpr (kWidensAgain) values[pack] = widen_again(pack, at) - pivot;
    finish_forward(moved, at, kept[pack], values[pack], scaling);
  });
}

// Walks a tile that is too long for registers, `kPacks` packs at a time.
template <class Program, class Lane, int kPacks>
struct Walk {
  static constexpr bool kDraws = Lane::kAccess == 8;
  using At = Cursor<Lane, kDraws>;
  using Real = typename At::Real;
  using Kept = KeptBy<Program, At>;

  const Program moved;
  const Norm& norm;
  const GpuGrid& grid;
  const Lane& lane;

  template <class Visit>
  FUSEGRAD_DEVICE void each_pack(int first, Visit visit) const {
    for_each_pack<kPacks, kDraws>(norm, lane, visit, first);
  }

  FUSEGRAD_DEVICE void fetch(int first, Kept (&kept)[kPacks]) const {
    LoadedBy<Program, At> loaded[kPacks];
    load_packs<kPacks, kDraws>(
        moved, norm, lane, loaded, [] {}, first);
    each_pack(first, [&](int i, const At& at) { kept[i] = moved.prepare(at, loaded[i]); });
  }

  // A thread reads back only what it wrote, so no barrier guards these. Lanes are a word apart,
  // which keeps them in different banks.
  [[nodiscard]] FUSEGRAD_DEVICE uint32_t& shared_word(int pack, int word) const {
    auto* words = reinterpret_cast<uint32_t*>(cuda::shared_memory() + grid.scratch_offset);
    return words[(pack * Words<Kept>::kCount + word) * cuda::threads_x() + cuda::thread_x()];
  }

  // Welford's update, a few packs at a time.
  template <bool kKeepsRow>
  [[nodiscard]] FUSEGRAD_DEVICE Moments<Real> moments() const {
    Moments<Real> moments;
    for (int first = 0; Lane::offset_of(first) < lane.room; first += kPacks) {
      Kept kept[kPacks];
      fetch(first, kept);
      Real count = 0;
      Real total = 0;
      each_pack(first, [&](int i, const At& at) {
        count += at.live_columns();
        moved.source(at, kept[i]).add_to(total);
        if constexpr (kKeepsRow) {
          const auto raw = bit_cast<Words<Kept>>(kept[i]);
          for (int word = 0; word < Words<Kept>::kCount; ++word) {
            shared_word(first + i, word) = raw.words[word];
          }
        }
      });
      const Real inverse_count = cuda::reciprocal(count);
      const Real pivot = norm.centered ? total * inverse_count : 0;
      Real distances = 0;
      Real squares = 0;
      each_pack(first, [&](int i, const At& at) {
        const auto distance = at.live(moved.source(at, kept[i]) - pivot);
        distance.add_to(distances);
        distance.add_products_to(squares, distance);
      });
      moments.merge(
          Moments<Real>::around(pivot, count, inverse_count, distances, squares, norm.centered));
    }
    return moments;
  }

  FUSEGRAD_DEVICE void finish(const Scaling<Real>& scaling) const {
    // Backwards, because the end of the tile is the likeliest to be in cache still.
    const int rounds = ceil_div(static_cast<int>(grid.tile_width), Lane::offset_of(kPacks));
    for (int first = (rounds - 1) * kPacks; first >= 0; first -= kPacks) {
      Kept kept[kPacks];
      if (grid.keeps_row) {
        each_pack(first, [&](int i, const At& /*at*/) {
          Words<Kept> raw;
          for (int word = 0; word < Words<Kept>::kCount; ++word) {
            raw.words[word] = shared_word(first + i, word);
          }
          kept[i] = bit_cast<Kept>(raw);
        });
      } else {
        fetch(first, kept);
      }
      each_pack(first, [&](int i, const At& at) {
        finish_forward(moved, at, kept[i], moved.source(at, kept[i]) - scaling.pivot, scaling);
      });
    }
  }
};

// A block is one team.
template <class Program, class Lane, int kPacks, int kThreads>
FUSEGRAD_KERNEL(kThreads)
forward_looping(FUSEGRAD_CONSTANT Program program, FUSEGRAD_CONSTANT Norm norm,
                FUSEGRAD_CONSTANT GpuGrid grid) {
  using T = typename Lane::Element;
  using Real = Wide<T>;
  cuda::await_earlier_kernels();
  const Tile tile(norm, grid);
  const Lane lane(norm, grid, tile, tile.row_block, norm.dropout.read_seed());
  const Walk<Program, Lane, kPacks> walk{lane.seek(program), norm, grid, lane};
  const int64_t first_tile = (lane.row * norm.groups + tile.group) * grid.tiles;
  auto* tile_moments = static_cast<Moments<Real>*>(grid.tile_sums);

  Moments<Real> moments;
  if (grid.phase == Phase::kFinish) {
    if (Program::kOnlyMoments && tile.index > 0) return;
    FUSEGRAD_NO_UNROLL
    for (int i = cuda::thread_x(); i < grid.tiles; i += cuda::threads_x()) {
      moments.merge(tile_moments[first_tile + i]);
    }
  } else {
    draw_tile_mask<false>(norm, grid, tile, lane);
    const bool keeps_row = !Program::kOnlyMoments && grid.keeps_row;
    moments = keeps_row ? walk.template moments<true>() : walk.template moments<false>();
  }
  moments = Team<Real>(grid, tile.index).merge(moments, norm.centered);

  if (grid.phase != Phase::kTileSums) {
    const auto scaling = conclude<T>(program, norm, tile, lane.row, moments);
    if constexpr (!Program::kOnlyMoments) walk.finish(scaling);
  } else if (cuda::thread_x() == 0) {
    tile_moments[first_tile + tile.index] = moments;
  }
}

}  // namespace fusegrad::row::gpu
