#include <algorithm>

#include "core/workspace.h"
#include "ops/attention/hopper/arguments.h"
#include "ops/attention/hopper/launch.h"

namespace fusegrad::attention::hopper {
namespace {

constexpr int kThreads = 256;
// The copies of a table's sums hold about this many entries together.
constexpr int64_t kCopiedEntries = 4096;
constexpr int64_t kMostCopies = 8;

cuda::TileMap map_rows(const Rows& rows, const Problem& problem) {
  const Sequences& all = problem.sequences;
  const int64_t stride = rows.row_stride;
  const int bytes = size_of(problem.dtype);
  if (!all.is_jagged()) {
    return cuda::map_tiles({rows.data,
                            {rows.width, all.max_length, problem.heads, all.count, 1},
                            {1, stride, rows.head_stride, rows.sequence_stride, 8},
                            bytes});
  }
  return cuda::map_tiles({rows.data,
                          {rows.width, kWindow, problem.heads, all.rows + 1, kWindow + 1},
                          {1, stride, rows.head_stride, stride, kWrappingStride - stride},
                          bytes});
}

ExactSums sums_for(const OptionalOutput& gradient, int64_t entries) {
  if (!gradient) return {};
  const int heads = heads_of(*gradient);
  const auto copies = std::clamp<int64_t>(kCopiedEntries / (entries * heads), 1, kMostCopies);
  return {nullptr, static_cast<int>(entries), heads,
          static_cast<int>(std::bit_floor<uint64_t>(copies))};
}

// A kernel, since a memset would keep the next one from starting early.
FUSEGRAD_KERNEL(kThreads)
clear_kernel(int64_t* words, int64_t count) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t index = int64_t{cuda::block_index()} * kThreads + cuda::thread_x();
  if (index < count) words[index] = 0;
}

void clear_counts(const Context& context, Workspace& workspace, Arguments& arguments) {
  const bool draws = arguments.plan.draws_tasks && arguments.schedule.tasks > arguments.blocks;
  const int64_t position = arguments.d_position.words();
  const int64_t time = arguments.d_time.words();
  const int64_t count = position + time + (draws ? 1 : 0);
  auto* words = static_cast<int64_t*>(workspace.allocate(count * int64_t{sizeof(int64_t)}));
  if (position > 0) arguments.d_position.digits = words;
  if (time > 0) arguments.d_time.digits = words + position;
  if (draws) arguments.drawn = reinterpret_cast<uint32_t*>(words + position + time);
  cuda::launch(context, cuda::handle_of<&clear_kernel>(),
               {ceil_div<int64_t>(count, kThreads), kThreads}, words, count);
}

struct Rounding {
  ExactSums sums;
  void* gradient = nullptr;
  DType dtype = DType::kFloat32;
  int64_t count = 0;

  static Rounding of(const ExactSums& sums, const OptionalOutput& gradient) {
    if (!gradient) return {};
    return {sums, gradient->mutable_data(), gradient->dtype, gradient->numel()};
  }
};

// A warp for each element of the two gradients.
FUSEGRAD_KERNEL(kThreads)
round_kernel(FUSEGRAD_CONSTANT Rounding position, FUSEGRAD_CONSTANT Rounding time, double scale) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  int64_t index = (int64_t{cuda::block_index()} * kThreads + cuda::thread_x()) / kWarpSize;
  const Rounding& table = index < position.count ? position : time;
  if (index >= position.count) index -= position.count;
  if (index >= table.count) return;
  const ExactSums& sums = table.sums;
  // The distances that no sequence can have lie at the position table's two ends.
  const int64_t entry = index / sums.heads - (table.count / sums.heads - sums.entries) / 2;
  const bool is_used = 0 <= entry && entry < sums.entries;
  const double total =
      is_used ? scale * sums.total(static_cast<int>(entry), static_cast<int>(index % sums.heads))
              : 0;
  if (cuda::thread_x() % kWarpSize == 0) store_as(table.dtype, table.gradient, index, total);
}

}  // namespace

void run(const Context& context, const Problem& problem, std::span<const Sweep> sweeps,
         const TableGradients& tables, const Plan& plan) {
  const Sweep& first = sweeps.front();
  const auto schedule =
      gpu::Schedule::of(problem, plan.groups * kTile, static_cast<int>(sweeps.size()));
  Arguments arguments{
      .sides = {{map_rows(first.own.scoring, problem), plan.variant.differentiates
                                                           ? map_rows(first.own.values, problem)
                                                           : cuda::TileMap{}},
                {map_rows(first.walked.scoring, problem), map_rows(first.walked.values, problem)}},
      .problem = problem,
      .sweeps = {first, sweeps.back()},
      .schedule = schedule,
      .plan = plan,
      .alpha = static_cast<float>(problem.alpha),
      .scale = static_cast<float>(problem.scale),
      .scoring_scale = static_cast<float>(problem.alpha * problem.scale),
      .blocks = static_cast<int>(
          std::min<int64_t>(schedule.tasks, cuda::profile(context).multiprocessors)),
      .drawn = nullptr,
      .d_position = sums_for(tables.position, 2 * int64_t{problem.bias.middle} + 1),
      .d_time = sums_for(tables.time, problem.bias.buckets.edge_count + 1)};
  Workspace workspace(context);
  clear_counts(context, workspace, arguments);
  const cuda::Kernel kernel = plan.variant.reads_pairs
                                  ? kernel_with_pairs(problem.dtype, plan.variant)
                                  : plain_kernel(problem.dtype, plan.variant);
  cuda::launch(context, kernel,
               {arguments.blocks, (plan.groups + 1) * 4 * kWarpSize, 1, plan.shared_bytes},
               arguments);

  const auto position = Rounding::of(arguments.d_position, tables.position);
  const auto time = Rounding::of(arguments.d_time, tables.time);
  cuda::launch(context, cuda::handle_of<&round_kernel>(),
               {ceil_div<int64_t>(position.count + time.count, kThreads / kWarpSize), kThreads},
               position, time, problem.scale);
}

}  // namespace fusegrad::attention::hopper
