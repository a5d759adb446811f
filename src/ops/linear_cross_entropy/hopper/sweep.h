// The kernel of both sweeps. A task owns 128 rows of one operand and walks the other in steps of
// 128. A pass turns each step's dots into weights, by which the walked rows are then summed. Of the
// two warpgroups that walk, one has the tensor cores while the other takes exponentials.
#pragma once

#include <cmath>

#include "core/cuda/tile_stores.h"
#include "ops/linear_cross_entropy/hopper/sweeps.h"
#include "ops/linear_cross_entropy/hopper/tiling.h"

namespace fusegrad::cross_entropy::hopper {

inline constexpr int kSweepRows = 128;
inline constexpr int kWalkers = 2 * cuda::kWarpgroupThreads;
inline constexpr int kSweepThreads = kWalkers + cuda::kWarpgroupThreads;
inline constexpr float kLog2OfE = 1.44269504F;
inline constexpr float kLogOf2 = 0.693147181F;

// A thread's share of a step's dots.
using Dots = float[kSweepRows / 2];

// Which of a thread's two rows its value `i` is in.
FUSEGRAD_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }

// Over the four lanes that share a row.
template <class Combine>
FUSEGRAD_DEVICE float across_row(float value, Combine combine) {
  value = combine(value, cuda::shuffle_xor(value, 1));
  return combine(value, cuda::shuffle_xor(value, 2));
}

FUSEGRAD_DEVICE float sum_across_row(float value) {
  return across_row(value, [](float a, float b) { return a + b; });
}

// A table's entries for the thread's two columns among the `eighth` eight.
template <class Entry>
FUSEGRAD_DEVICE cuda::Run<Entry, 2> pair_in(const Entry (&table)[kSweepRows], int eighth) {
  return cuda::Run<Entry, 2>::load(table + cuda::product_column(4 * eighth));
}

// Calls `visit(i, entry)` for each dot, with its column's entry in a table.
template <class Visit>
FUSEGRAD_DEVICE void for_each_dot(const float (&table)[kSweepRows], Visit visit) {
  FUSEGRAD_UNROLL
  for (int eighth = 0; eighth < kSweepRows / 8; ++eighth) {
    const auto pair = pair_in(table, eighth);
    FUSEGRAD_UNROLL
    for (int i = 0; i < 4; ++i) visit(4 * eighth + i, pair.words[i % 2]);
  }
}

// A step's weights in 16 bits, as the first factor of a product.
template <class T>
struct Weights {
  cuda::Fragment factors[2][4];

  FUSEGRAD_DEVICE void round(const Dots& values) {
    FUSEGRAD_UNROLL
    for (int i = 0; i < 8; ++i) factors[i / 4][i % 4] = cuda::as_factor<T>(values + 8 * i);
    pin();
  }

  // The thread's two columns among the `eighth` eight, in one of its rows.
  FUSEGRAD_DEVICE uint32_t& pair(int eighth, int half) {
    return factors[eighth / 8][eighth / 2 % 4].words[eighth % 2 * 2 + half];
  }

  template <int kTiles>
  FUSEGRAD_DEVICE void add_to(float (&sums)[32 * kTiles], const cuda::Tile (&walked)[kTiles][2]) {
    pin();
    cuda::pin(sums);
    cuda::wgmma_fence();
    cuda::multiply_tiles<T, 2>(sums, factors[0], &walked[0][0]);
    cuda::multiply_tiles<T, 2>(sums, factors[1], &walked[0][1]);
    cuda::wgmma_commit();
    cuda::wgmma_wait<0>();
    cuda::pin(sums);
  }

  FUSEGRAD_DEVICE void pin() {
    cuda::pin(factors[0]);
    cuda::pin(factors[1]);
  }
};

template <class Pass>
struct Sweep {
  cuda::TileMap own;
  cuda::TileMap walked;
  Tiling tiling;
  Results results;
  Results pieces;
  Pass pass;
};

// `kTiles` make a row.
template <class Pass, int kTiles>
struct SweepMemory {
  static constexpr int kStages = kTiles == 4 ? 2 : 4;
  // Left alone, the two warpgroups could multiply together, and then leave the tensor cores idle
  // together. Narrow rows are limited by their exponentials instead.
  static constexpr bool kTakesTurns = kTiles == 4;

  cuda::Tile own[2][kTiles];
  cuda::Tile walked[kStages][kTiles][2];
  // What the pass knows of the walked rows.
  typename Pass::Columns columns[kStages];
  // It comes with the own rows, of which there are none after the last task.
  Task task;
  int own_rows;
  cuda::Ring<1> owning;
  cuda::Ring<kStages> walking;
  cuda::MBarrier turns[2];
  // What a weight of 1 stands for.
  float unit;
  float scratch[kSweepThreads / kWarpSize];

  FUSEGRAD_DEVICE void open() {
    owning.open(0, cuda::kWarpgroupThreads, kWalkers);
    for (int i = 0; i < kStages; ++i) walking.open(i, cuda::kWarpgroupThreads, kWalkers);
    for (cuda::MBarrier& turn : turns) turn.open(cuda::kWarpgroupThreads);
    cuda::publish_shared_memory();
  }
};

// The last warpgroup. Each thread notes one walked row of a step, and the first starts the copies.
template <class Pass, int kTiles>
FUSEGRAD_DEVICE void load(const Sweep<Pass>& sweep, SweepMemory<Pass, kTiles>& memory) {
  const int thread = cuda::thread_x() - kWalkers;
  const bool leads = cuda::uniform(thread) == 0 && cuda::elect_one();
  const auto copy = [&](const cuda::TileMap& map, int first, cuda::MBarrier& filled, auto tile_at) {
    if (!leads) return filled.arrive();
    filled.arrive_expecting(2 * kTiles);
    FUSEGRAD_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      cuda::tma_load(tile_at(i / 2, i % 2), map,
                     {i / 2 * cuda::kTileSize, first + i % 2 * cuda::kTileSize}, filled);
    }
  };
  const Shares shares(sweep.tiling);
  const int walked_rows = sweep.tiling.terms.size();
  cuda::Turn owning;
  const auto post = [&](const Task& task, int rows) -> cuda::MBarrier& {
    cuda::MBarrier& filled = memory.owning.claim(owning);
    owning.advance(1);
    if (leads) {
      memory.task = task;
      memory.own_rows = rows;
    }
    return filled;
  };
  cuda::Turn turn;
  for (int index = cuda::block_index(); index < shares.tasks(); index += sweep.tiling.workers) {
    const Task task = shares.task(index);
    copy(sweep.own, task.first_row, post(task, shares.rows()),
         [&](int along, int group) { return &memory.own[group][along]; });
    for (int step = task.first_step; step < task.end_step; ++step, turn.advance(memory.kStages)) {
      const int row = step * kSweepRows + thread;
      const auto column = sweep.pass.column(row, row < walked_rows, memory.unit);
      cuda::MBarrier& filled = memory.walking.claim(turn);
      memory.columns[turn.stage].set(thread, column);
      copy(sweep.walked, step * kSweepRows, filled,
           [&](int along, int half) { return &memory.walked[turn.stage][along][half]; });
    }
  }
  post({}, 0).arrive();
}

// `first` is the warpgroup's first row, of `rows`.
template <class T, int kCount>
FUSEGRAD_DEVICE void store(const Results& to, int64_t first, int rows, int columns,
                           const float (&sums)[kCount], const float (&of_rows)[2]) {
  for (int half = 0; half < 2 && to.of_rows != nullptr; ++half) {
    const int row = cuda::product_row(2 * half);
    if (row < rows && cuda::product_column(0) == 0) to.of_rows[first + row] = of_rows[half];
  }
  if (to.sums == nullptr) return;
  const auto store_as = [&](auto* data) {
    const bool has_aligned_pairs =
        columns % 2 == 0 && reinterpret_cast<uintptr_t>(data) % (2 * sizeof(*data)) == 0;
    cuda::store_window(data + first * to.stride, {rows, columns, to.stride, 1, has_aligned_pairs},
                       sums);
  };
  to.dtype == DType::kFloat32 ? store_as(static_cast<float*>(to.sums))
                              : store_as(static_cast<T*>(to.sums));
}

template <class T, class Pass, int kTiles>
FUSEGRAD_DEVICE void walk(const Sweep<Pass>& sweep, SweepMemory<Pass, kTiles>& memory, int group) {
  const auto first_row = [&] { return memory.task.first_row + group * cuda::kTileSize; };
  int steps_taken = 0;
  for (cuda::Turn owning;; owning.advance(1)) {
    memory.owning.await(owning);
    if (cuda::uniform(memory.own_rows) == 0) return;
    typename Pass::Rows rows(sweep.pass, first_row() + cuda::product_row(0), memory.own_rows);
    float sums[32 * kTiles]{};
    const int end_step = cuda::uniform(memory.task.end_step);
    for (int step = cuda::uniform(memory.task.first_step); step < end_step; ++step, ++steps_taken) {
      const cuda::Turn turn{steps_taken & (memory.kStages - 1), steps_taken / memory.kStages};
      Dots dots;
      memory.walking.await(turn);
      if (memory.kTakesTurns) memory.turns[group].wait(steps_taken + group - 1);
      cuda::wgmma_fence();
      cuda::dot_lines<T, kTiles>(dots, memory.own[group], memory.walked[turn.stage][0]);
      cuda::wgmma_commit();
      if (memory.kTakesTurns) memory.turns[1 - group].arrive();
      cuda::wgmma_wait<0>();
      cuda::pin(dots);
      Weights<T> weights;
      rows.weigh(dots, memory.columns[turn.stage], step * kSweepRows, weights, sums);
      if (sweep.results.sums != nullptr) weights.add_to(sums, memory.walked[turn.stage]);
      memory.walking.release(turn);
    }
    const int piece = memory.task.piece;
    const int first = first_row();
    const int rows_left = memory.own_rows - first;
    memory.owning.release(owning);

    float of_rows[2];
    rows.finish(sums, of_rows, memory.unit);
    const bool is_whole = piece == Task::kWhole;
    store<T>(is_whole ? sweep.results : sweep.pieces,
             is_whole ? first : piece * kSweepRows + group * cuda::kTileSize, rows_left,
             is_whole ? sweep.tiling.columns : sweep.tiling.tile_columns, sums, of_rows);
  }
}

template <class T, class Pass, int kTiles>
FUSEGRAD_KERNEL(kSweepThreads)
sweep_kernel(FUSEGRAD_CONSTANT Sweep<Pass> sweep) {
  auto& memory = *reinterpret_cast<SweepMemory<Pass, kTiles>*>(cuda::aligned_shared_memory());
  const int group = cuda::uniform(cuda::thread_x() / cuda::kWarpgroupThreads);
  if (cuda::thread_x() == 0) memory.open();
  cuda::await_earlier_kernels();
  const float unit = sweep.pass.template unit_of_weights<T>(memory.scratch);
  if (cuda::thread_x() == 0) memory.unit = unit;
  cuda::sync_block();
  if (group < 2) {
    cuda::claim_registers<232>();
    walk<T>(sweep, memory, group);
  } else {
    cuda::yield_registers<40>();
    load(sweep, memory);
  }
}

// An operand of the logits.
struct Side {
  const void* data;
  int64_t stride;
  Extent rows;

  static Side of_x(const Logits& logits) {
    return {logits.x, logits.x_stride, {static_cast<int>(logits.rows), logits.count}};
  }
  static Side of_weight(const Logits& logits) {
    return {logits.weight, logits.weight_stride, {static_cast<int>(logits.classes)}};
  }
};

template <class Pass>
void sweep(const Context& context, const Logits& logits, const Side& own, const Side& walked,
           const Pass& pass, const Results& results) {
  const auto map = [&](const Side& side) {
    return cuda::map_tiles(
        {side.data, {logits.width, side.rows.most, 1, 1, 1}, {1, side.stride, 8, 8, 8}});
  };
  const auto launch = [&]<int kTiles>() {
    const Tiling tiling{.rows = own.rows,
                        .columns = static_cast<int>(logits.width),
                        .terms = walked.rows,
                        .tile_rows = kSweepRows,
                        .tile_columns = kTiles * cuda::kTileSize,
                        .step_terms = kSweepRows,
                        .workers = cuda::profile(context).multiprocessors,
                        .task_cost = 2};
    Workspace workspace(context);
    const Results pieces = pieces_for(workspace, tiling, results);
    const cuda::Kernel kernel = logits.dtype == DType::kFloat16
                                    ? cuda::handle_of<&sweep_kernel<Float16, Pass, kTiles>>()
                                    : cuda::handle_of<&sweep_kernel<BFloat16, Pass, kTiles>>();
    cuda::launch(context, kernel,
                 {tiling.workers, kSweepThreads, 1, sizeof(SweepMemory<Pass, kTiles>) + 1024},
                 Sweep<Pass>{map(own), map(walked), tiling, results, pieces, pass});
    merge(context, tiling, pieces, results, Pass::kMerging);
  };
  if (logits.width <= 64) return launch.template operator()<1>();
  if (logits.width <= 128) return launch.template operator()<2>();
  launch.template operator()<4>();
}

}  // namespace fusegrad::cross_entropy::hopper
