// The sweep on Hopper's tensor cores. Each warpgroup owns 64 rows, and one thread keeps TMA filling
// a ring of walked tiles. A step's sums run on into the next step's dots, so that a warpgroup waits
// once a step, and another has the tensor cores while it takes SiLU.
#include "core/cuda/tiles.h"
#include "ops/attention/cuda/schedule.h"
#include "ops/attention/cuda/scores.h"

namespace fusegrad::attention::gpu {
namespace {

using cuda::Turn;

constexpr int kTile = cuda::kTileSize;

struct SideMaps {
  cuda::TileMap scoring;
  cuda::TileMap values;
};

struct Arguments {
  SideMaps own;
  SideMaps walked;
  Problem problem;
  Sweep sweep;
  Schedule schedule;
  int stages;
};

struct Step {
  // The first walked row.
  int first;
  bool is_last;
};

// In shared memory, since the sums leave no registers for it.
struct Control {
  cuda::MBarrier own;
  cuda::MBarrier filled[kMostStages];
  cuda::MBarrier emptied[kMostStages];
  // What each stage holds.
  Step steps[kMostStages];
  // The rest is for the thread that loads.
  Reach reach;
  Turn filling;
  int unloaded;
  // Of the sequence's first row.
  cuda::TileOrigin origin;
};

static_assert(sizeof(Control) + 1024 <= kSpareBytes);

// A tile must not bring in the next sequence's rows, which may hold NaN, but TMA stops only at a
// tensor's edge. So a jagged map has a window of rows that ends at each row, and a sequence is the
// tail of the window that ends where it does. To reach back by a window takes a negative stride,
// which a last axis makes by wrapping round the addresses, as Triton's ragged descriptors do.
constexpr int kWindow = kLongestSequence + 1;

cuda::TileMap map_rows(const Rows& rows, const Problem& problem) {
  const Sequences& all = problem.sequences;
  const int64_t stride = rows.row_stride;
  if (!all.is_jagged()) {
    return cuda::map_tiles({rows.data,
                            {rows.width, all.max_length, problem.heads, all.count, 1},
                            {1, stride, rows.head_stride, rows.sequence_stride, 8}});
  }
  return cuda::map_tiles({rows.data,
                          {rows.width, kWindow, problem.heads, all.rows + 1, kWindow + 1},
                          {1, stride, rows.head_stride, stride, kWrappingStride - stride}});
}

FUSEGRAD_DEVICE cuda::TileOrigin origin_of(const Sequences& all, const Sequence& sequence,
                                           int head) {
  if (!all.is_jagged()) return {{0, 0, head, static_cast<int>(sequence.index), 0}};
  const auto end = static_cast<int>(sequence.start + sequence.length);
  return {{0, kWindow - sequence.length, head, end, kWindow}};
}

// Shared memory: each warpgroup's own tiles, the ring, the control, and then the pairs' biases.
template <int kTiles, bool kHasOwnValues>
class Pipeline {
 public:
  FUSEGRAD_DEVICE explicit Pipeline(const Arguments& arguments)
      : arguments_(arguments), control_(*reinterpret_cast<Control*>(stage(arguments.stages))) {}

  // The tiles of `scoring`, then those of `values`.
  [[nodiscard]] static FUSEGRAD_DEVICE cuda::Tile* own(int group) {
    return reinterpret_cast<cuda::Tile*>(cuda::aligned_shared_memory()) + group * kOwnTiles;
  }

  [[nodiscard]] static FUSEGRAD_DEVICE cuda::Tile* stage(int index) {
    return own(groups()) + index * 2 * kTiles;
  }

  [[nodiscard]] FUSEGRAD_DEVICE void* biases() const { return &control_ + 1; }

  // The whole block calls it.
  FUSEGRAD_DEVICE void start(const Assignment& job) const {
    if (cuda::thread_x() == 0) {
      open(job);
      control_.own.arrive_expecting(groups() * kOwnTiles);
      FUSEGRAD_NO_UNROLL
      for (int group = 0; group < groups(); ++group) {
        load(arguments_.own, job.first + group * kTile, kHasOwnValues, own(group), control_.own);
      }
      FUSEGRAD_NO_UNROLL
      for (int i = 0; i < arguments_.stages; ++i) fill();
    }
    cuda::sync_block();
    control_.own.wait(0);
  }

  [[nodiscard]] FUSEGRAD_DEVICE Step await(const Turn& turn) const {
    control_.filled[turn.stage].wait(turn.round);
    return control_.steps[turn.stage];
  }

  // For when the step before has been multiplied: releases its stage, and refills one. With stages
  // to spare that is the one before, so that the warpgroups need not keep pace.
  FUSEGRAD_DEVICE void release_before(const Turn& turn) const {
    const int stages = arguments_.stages;
    const int step = turn.round > 0 ? stages : turn.stage;
    if (step == 0 || cuda::thread_x() % kWarpSize != 0) return;
    control_.emptied[(turn.stage > 0 ? turn.stage : stages) - 1].arrive();
    if (cuda::thread_x() == 0 && (stages < kMostStages || step > 1)) fill();
  }

 private:
  static constexpr int kOwnTiles = (kHasOwnValues ? 2 : 1) * kTiles;

  static FUSEGRAD_DEVICE int groups() { return cuda::threads_x() / cuda::kWarpgroupThreads; }

  FUSEGRAD_DEVICE void open(const Assignment& job) const {
    control_.own.open(1);
    FUSEGRAD_UNROLL
    for (int i = 0; i < kMostStages; ++i) {
      control_.filled[i].open(1);
      control_.emptied[i].open(cuda::threads_x() / kWarpSize);
    }
    cuda::publish_barriers();
    const Problem& problem = arguments_.problem;
    const Sequence& sequence = job.sequence;
    const Reach reach =
        problem.mask_of(sequence).of_any(arguments_.sweep.owns_keys, job.first, groups() * kTile);
    control_.reach = reach;
    control_.filling = {};
    control_.unloaded = reach.next_tile(0, kTile);
    control_.origin = origin_of(problem.sequences, sequence, job.head);
  }

  FUSEGRAD_DEVICE void fill() const {
    const int first = control_.unloaded;
    if (first == Reach::kNoTile) return;
    const Turn turn = control_.filling;
    if (turn.round > 0) control_.emptied[turn.stage].wait(turn.round - 1);
    control_.unloaded = control_.reach.next_tile(first + kTile, kTile);
    control_.steps[turn.stage] = {first, control_.unloaded == Reach::kNoTile};
    control_.filled[turn.stage].arrive_expecting(2 * kTiles);
    load(arguments_.walked, first, true, stage(turn.stage), control_.filled[turn.stage]);
    control_.filling.advance(arguments_.stages);
  }

  FUSEGRAD_DEVICE void load(const SideMaps& maps, int first, bool has_values, cuda::Tile* to,
                            cuda::MBarrier& barrier) const {
    cuda::TileOrigin origin = control_.origin;
    origin.along[1] += first;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kTiles; ++i, origin.along[0] += kTile) {
      cuda::tma_load(to + i, maps.scoring, origin, barrier);
      if (has_values) cuda::tma_load(to + kTiles + i, maps.values, origin, barrier);
    }
  }

  const Arguments& arguments_;
  Control& control_;
};

template <class T>
FUSEGRAD_DEVICE void round_to_factors(const float (&values)[32], cuda::Fragment (&factors)[4]) {
  FUSEGRAD_UNROLL
  for (int i = 0; i < 4; ++i) factors[i] = cuda::as_factor<T>(values + 8 * i);
  cuda::pin(factors);
}

template <class T, int kWidth, bool kSumsScoring, bool kSumsValues>
FUSEGRAD_DEVICE void walk(const Arguments& arguments, const Assignment& job) {
  constexpr int kTiles = kWidth / kTile;
  const Problem& problem = arguments.problem;
  const Sweep& sweep = arguments.sweep;
  const Pipeline<kTiles, kSumsScoring> pipeline(arguments);
  Scores<T, kTile, false> tile(problem, sweep.owns_keys, job.sequence, job.first,
                               pipeline.biases());
  pipeline.start(job);
  const cuda::Tile* own =
      pipeline.own(cuda::shuffle_from(cuda::thread_x() / cuda::kWarpgroupThreads, 0));

  float scoring_sums[kWidth / 2]{};
  float value_sums[kWidth / 2]{};
  cuda::Fragment weights[4]{};
  cuda::Fragment slopes[4]{};
  const auto pin_sums = [&] {
    if constexpr (kSumsValues) cuda::pin(value_sums);
    if constexpr (kSumsScoring) cuda::pin(scoring_sums);
  };
  pin_sums();
  for (Turn turn;; turn.advance(arguments.stages)) {
    const cuda::Tile* rows = pipeline.stage(turn.stage);
    const Step step = pipeline.await(turn);
    tile.move_to(step.first);
    tile.read_pairs(job.head);
    // The widest sums leave no registers for the last step's factors beside this step's dots.
    if constexpr (kSumsScoring && (kSumsValues ? 2 : 1) * kWidth > kWide) {
      cuda::sync_warp();
      cuda::wgmma_wait<0>();
    }
    float dots[32];
    float gradients[32];
    cuda::wgmma_fence();
    cuda::dot_lines<T, kTiles>(dots, own, rows);
    if constexpr (kSumsScoring) cuda::dot_lines<T, kTiles>(gradients, own + kTiles, rows + kTiles);
    cuda::wgmma_commit();
    cuda::wgmma_wait<0>();
    cuda::pin(dots);
    if constexpr (kSumsScoring) cuda::pin(gradients);
    pipeline.release_before(turn);

    tile.template activate<kSumsScoring>(dots, gradients);
    if constexpr (kSumsValues) round_to_factors<T>(dots, weights);
    if constexpr (kSumsScoring) round_to_factors<T>(gradients, slopes);
    pin_sums();
    cuda::wgmma_fence();
    if constexpr (kSumsValues) cuda::multiply_tiles<T>(value_sums, weights, rows + kTiles);
    if constexpr (kSumsScoring) cuda::multiply_tiles<T>(scoring_sums, slopes, rows);
    cuda::wgmma_commit();
    if (step.is_last) break;
  }
  cuda::sync_warp();
  cuda::wgmma_wait<0>();
  pin_sums();
  if constexpr (kSumsValues) {
    store_sums<T>(value_sums, problem.scale, sweep.sums.values, job.sequence, job.head, job.first,
                  0);
  }
  if constexpr (kSumsScoring) {
    store_sums<T>(scoring_sums, problem.scale * problem.alpha, sweep.sums.scoring, job.sequence,
                  job.head, job.first, 0);
  }
}

// The narrowest forward fits 128 registers, and so twice as many warps.
template <class T, int kWidth, bool kSumsScoring, bool kSumsValues>
FUSEGRAD_KERNEL_FOR(kMostWarpgroups* cuda::kWarpgroupThreads,
                    kWidth == kNarrow && !kSumsScoring ? 2 : 1)
sweep_kernel(FUSEGRAD_CONSTANT Arguments arguments) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const Assignment job = start_block<T>(arguments.problem, arguments.sweep, arguments.schedule);
  if (!job.is_idle()) walk<T, kWidth, kSumsScoring, kSumsValues>(arguments, job);
}

template <class T, int kWidth>
cuda::Kernel kernel_for(const Sweep& sweep) {
  if (!sweep.sums_scoring()) return cuda::handle_of<&sweep_kernel<T, kWidth, false, true>>();
  if constexpr (kWidth <= kWide) {
    if (sweep.sums_values()) return cuda::handle_of<&sweep_kernel<T, kWidth, true, true>>();
  }
  return cuda::handle_of<&sweep_kernel<T, kWidth, true, false>>();
}

template <class T>
cuda::Kernel kernel_for(const Sweep& sweep, int width) {
  return width == kNarrow ? kernel_for<T, kNarrow>(sweep)
         : width == kWide ? kernel_for<T, kWide>(sweep)
                          : kernel_for<T, 2 * kWide>(sweep);
}

}  // namespace

void run_wgmma(const Context& context, const Problem& problem, const Sweep& sweep,
               const Plan& plan) {
  const Arguments arguments{
      {map_rows(sweep.own.scoring, problem),
       sweep.sums_scoring() ? map_rows(sweep.own.values, problem) : cuda::TileMap{}},
      {map_rows(sweep.walked.scoring, problem), map_rows(sweep.walked.values, problem)},
      problem,
      sweep,
      Schedule::of(problem, sweep, plan),
      plan.stages};
  const cuda::Kernel kernel = problem.dtype == DType::kFloat16
                                  ? kernel_for<Float16>(sweep, plan.width)
                                  : kernel_for<BFloat16>(sweep, plan.width);
  cuda::launch(context, kernel,
               {arguments.schedule.blocks, plan.rows / kWarpRows * kWarpSize, 1, plan.shared_bytes},
               arguments);
}

}  // namespace fusegrad::attention::gpu
