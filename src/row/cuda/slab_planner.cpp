#include "row/cuda/slab_planner.h"

#include <algorithm>

namespace fusegrad::row {
namespace {

constexpr int kThreads = 128;
// No GPU has room for a block's slabs of wider rows.
constexpr int64_t kWidestInSlabs = 4096;

// A warp waits for its slabs, so a multiprocessor needs this many to stay busy.
int room_for_slabs(const Problem& problem, const GpuProfile& gpu) {
  return gpu.shared_bytes_per_multiprocessor / (problem.backward ? 16 : 24);
}

}  // namespace

// Fewer lanes to a row waste fewer columns, but a warp then has more rows and a larger slab.
std::optional<GpuPlan> plan_slabs(const Problem& problem, std::span<const GpuKernel> kernels,
                                  const GpuProfile& gpu, const Preferences& preferences) {
  const auto kernel = std::ranges::find_if(kernels, &GpuKernel::uses_slabs);
  if (kernel == kernels.end() || !problem.is_dense || problem.width == 0 ||
      problem.width > kWidestInSlabs) {
    return {};
  }
  const auto layout_with = [&](int lanes) {
    return SlabLayout::of(static_cast<int>(problem.width), lanes, problem.slab_element_bytes,
                          problem.backward);
  };
  const auto is_settled = [&](int lanes) {
    return preferences.lanes > 0 ? lanes >= preferences.lanes
                                 : layout_with(lanes).warp_bytes <= room_for_slabs(problem, gpu);
  };
  int lanes = 1;
  while (lanes < kMostSlabLanes && !is_settled(lanes)) lanes *= 2;
  const int threads =
      std::min(preferences.threads > 0 ? round_up(preferences.threads, kWarpSize) : kThreads,
               kernel->resident_threads);
  GpuPlan plan{.storage = Storage::kSlab, .kernel = *kernel, .launch = {}, .grid = {}};
  plan.grid.tile_width = problem.width;
  plan.grid.slab = layout_with(lanes);
  plan.launch = {.threads_x = lanes,
                 .threads_y = threads / lanes,
                 .shared_bytes = plan.grid.slab.offset_of_warp(threads / kWarpSize)};
  if (plan.launch.shared_bytes > gpu.shared_bytes_per_block) return {};
  return plan;
}

// Slabs take more instructions a column than registers, but keep lanes busy and accesses wide.
bool slabs_are_quicker(const Problem& problem, const GpuProfile& gpu, const GpuPlan& slabs,
                       const GpuPlan& registers) {
  constexpr double kWellFilled = 0.85;
  const GpuKernel& kernel = registers.kernel;
  const bool halves = size_of(problem.dtype) == 2;
  const int room = room_for_slabs(problem, gpu);
  const int bytes = slabs.grid.slab.warp_bytes;
  // Narrow accesses to 16-bit floats are so slow that half as many warps still do better.
  const bool narrow = halves && kernel.access < kPackSize;
  if (!repays_slow_start(problem) || bytes > (narrow ? 2 * room : room)) return false;
  if (kernel.access == 1) return problem.width > kPackSize;

  const int lanes = slabs.launch.threads_x;
  const int held = registers.launch.threads_x * kernel.packs * kPackSize;
  const bool idles = static_cast<double>(problem.width) < kWellFilled * held;
  if (narrow) return idles || (bytes <= room && (!problem.backward || lanes < kMostSlabLanes));
  const bool at_their_best = !problem.backward && lanes == 1;
  if (kernel.rotates) return idles || at_their_best;
  // Rows that are a multiple of 32 bytes apart crowd into a few of shared memory's banks.
  return halves && idles && at_their_best && problem.width % 16 != 0;
}

}  // namespace fusegrad::row
