// The sweep for any GPU, dtype and alignment. Each warp owns 16 rows, and the block copies the next
// walked tile while its warps work on this one.
#include "ops/attention/cuda/products.h"
#include "ops/attention/cuda/schedule.h"

namespace fusegrad::attention::gpu {
namespace {

struct Arguments {
  Problem problem;
  Sweep sweep;
  Schedule schedule;
  int stages;
};

template <class Products, int kWidth, bool kSumsScoring, bool kSumsValues>
FUSEGRAD_KERNEL(kMostWarps* kWarpSize)
sweep_kernel(FUSEGRAD_CONSTANT Arguments arguments) {
  using T = typename Products::T;
  constexpr int kStep = Products::kStep;
  const auto& [problem, sweep, schedule, stages] = arguments;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t warps = cuda::threads_x() / kWarpSize;
  zero_spare_rows<T>(problem, sweep.sums,
                     cuda::block_index() * warps + cuda::thread_x() / kWarpSize,
                     schedule.tasks * warps);
  const Task task = task_at(problem, schedule, cuda::block_index());
  if (task.is_idle()) return;
  const int first = task.first_row(sweep, schedule);

  const SharedSide<T> own(cuda::shared_memory(), sweep.walked, 1 << schedule.rows_log2);
  unsigned char* ring = own.end(kSumsScoring);
  const auto stage_bytes = static_cast<int>(SharedSide<T>(ring, sweep.walked, kStep).end() - ring);
  typename Products::Tile tile(problem, sweep.owns_keys, task.sequence, first,
                               ring + stages * stage_bytes);
  const Side& other = sweep.walked;
  const auto stage_at = [&](int stage) {
    return SharedSide<T>(ring + stage * stage_bytes, other, kStep);
  };

  Wide<T> scoring_sums[kWidth / 2]{};
  Wide<T> value_sums[kWidth / 2]{};
  own.load(sweep.own, task.sequence, task.head, first, kSumsScoring);
  int walked = tile.reach_of(0, own.rows).next_tile(0, kStep);
  int loaded = -1;
  for (int stage = 0; walked != Reach::kNoTile; stage = stages - 1 - stage) {
    const int next = tile.reach_of(0, own.rows).next_tile(walked + kStep, kStep);
    const SharedSide<T> rows = stage_at(stage);
    if (loaded != walked) {
      cuda::sync_block();
      rows.load(other, task.sequence, task.head, walked);
    }
    cuda::cp_async_wait();
    cuda::sync_block();
    if (stages > 1 && next != Reach::kNoTile) {
      stage_at(1 - stage).load(other, task.sequence, task.head, loaded = next);
    }
    if (tile.reach_of(warp_row(), kWarpRows).next_tile(walked, kStep) == walked) {
      tile.move_to(walked);
      tile.read_pairs(task.head);
      Wide<T> dots[kStep / 2]{};
      Wide<T> gradients[kStep / 2]{};
      Products::dot(own.scoring, rows.scoring, dots);
      if constexpr (kSumsScoring) Products::dot(own.values, rows.values, gradients);
      tile.template activate<kSumsScoring>(dots, gradients);
      if constexpr (kSumsValues) Products::mix(dots, rows.values, task.part * kWidth, value_sums);
      if constexpr (kSumsScoring)
        Products::mix(gradients, rows.scoring, task.part * kWidth, scoring_sums);
    }
    walked = next;
  }
  if constexpr (kSumsValues) {
    store_sums<T>(value_sums, problem.scale, sweep.sums.values, task.sequence, task.head, first,
                  task.part * kWidth);
  }
  if constexpr (kSumsScoring) {
    store_sums<T>(scoring_sums, problem.scale * problem.alpha, sweep.sums.scoring, task.sequence,
                  task.head, first, task.part * kWidth);
  }
}

template <class Products, int kWidth>
cuda::Kernel kernel_for_one_sum(const Sweep& sweep) {
  return sweep.sums_scoring() ? cuda::handle_of<&sweep_kernel<Products, kWidth, true, false>>()
                              : cuda::handle_of<&sweep_kernel<Products, kWidth, false, true>>();
}

}  // namespace

void run(const Context& context, const Problem& problem, const Sweep& sweep, const Plan& plan) {
  const cuda::Kernel kernel = with_products(problem.dtype, plan.arithmetic, [&](auto products) {
    using Products = decltype(products);
    if constexpr (std::is_same_v<Products, MmaProducts<typename Products::T>>) {
      if (plan.width == kWide) return kernel_for_one_sum<Products, kWide>(sweep);
      if (sweep.sums_scoring() && sweep.sums_values()) {
        return cuda::handle_of<&sweep_kernel<Products, kNarrow, true, true>>();
      }
    }
    return kernel_for_one_sum<Products, kNarrow>(sweep);
  });
  const int summed = greater(sweep.sums.scoring.width, sweep.sums.values.width);
  const Schedule schedule = Schedule::of(problem, plan.rows, ceil_div(summed, plan.width));
  cuda::launch(context, kernel,
               {schedule.tasks, plan.rows / kWarpRows * kWarpSize, 1, plan.shared_bytes},
               Arguments{problem, sweep, schedule, plan.stages});
}

}  // namespace fusegrad::attention::gpu
