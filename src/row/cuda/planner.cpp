#include <algorithm>
#include <bit>
#include <vector>

#include "fusegrad/norm.h"
#include "row/plan.h"

namespace fusegrad::row {
namespace {

constexpr int kForwardBlockThreads = 128;
constexpr int kBackwardBlockThreads = 256;
constexpr int kLoopingBlockThreads = 512;
constexpr int kMaxBlocksPerMultiprocessor = 16;
// The driver sets this much shared memory aside for each block.
constexpr int kReservedSharedBytes = 1024;
// A thread sums this many rows' parameter gradients at most, which bounds their error.
constexpr int64_t kMaxRowsPerTeam = 1024;
// Columns within a tile are 32-bit numbers, and a thread's count of them is an exact float.
constexpr int64_t kMaxTileWidth = int64_t{1} << 28;

class Planner {
 public:
  Planner(const Problem& problem, std::span<const GpuKernel> kernels, const GpuProfile& gpu,
          const Preferences& preferences)
      : problem_(problem), kernels_(kernels), gpu_(gpu), preferences_(preferences) {}

  [[nodiscard]] GpuPlan plan() const {
    if (preferences_.storage) {
      if (auto plan = with_storage(*preferences_.storage)) return finish(*plan, "it was asked for");
    }
    if (auto plan = with_storage(Storage::kRegisters)) {
      return finish(*plan, "the row fits a block's registers");
    }
    const bool few_rows = problem_.rows * problem_.groups * kMaxClusterSize < gpu_.multiprocessors;
    if (!few_rows && !problem_.reads_once) {
      if (auto plan = with_storage(Storage::kCluster)) {
        return finish(*plan, "the row fits a cluster's registers");
      }
      if (auto plan = with_storage(Storage::kShared)) {
        return finish(*plan, "the row fits a block's shared memory");
      }
      if (auto plan = with_storage(Storage::kSharedCluster)) {
        return finish(*plan, "the row fits a cluster's shared memory");
      }
    }
    if (problem_.rows * problem_.groups >= int64_t{16} * gpu_.multiprocessors) {
      if (auto plan = with_storage(Storage::kStreamed)) {
        return finish(*plan, "the row fits nowhere on chip, and there are rows for every block");
      }
    }
    return finish(
        with_storage(Storage::kSplit).value(),
        few_rows ? "there are too few rows to fill the chip" : "the row fits nowhere on chip");
  }

 private:
  [[nodiscard]] std::optional<GpuPlan> with_storage(Storage storage) const {
    const bool clustered = storage == Storage::kCluster || storage == Storage::kSharedCluster;
    const bool loops = storage != Storage::kRegisters && storage != Storage::kCluster &&
                       !(storage == Storage::kSplit && problem_.backward);
    std::optional<GpuPlan> best;
    for (const GpuKernel& kernel : candidates(loops)) {
      for (const int tiles : tile_counts(storage, clustered, kernel)) {
        GpuPlan plan{.storage = storage, .kernel = kernel, .launch = {}, .grid = {}};
        plan.grid.clustered = clustered;
        plan.grid.keeps_row = storage == Storage::kShared || storage == Storage::kSharedCluster;
        if (lay_out(plan, tiles) && (!best || cost(plan) < cost(*best))) best = plan;
      }
    }
    return best;
  }

  [[nodiscard]] std::vector<GpuKernel> candidates(bool loops) const {
    const int limit = preferences_.access > 0
                          ? std::min(problem_.widest_access, preferences_.access)
                          : problem_.widest_access;
    std::vector<GpuKernel> found;
    for (const GpuKernel& kernel : kernels_) {
      if (kernel.loops != loops || kernel.access > limit) continue;
      if (!found.empty() && kernel.access > found.front().access) found.clear();
      if (found.empty() || kernel.access == found.front().access) found.push_back(kernel);
    }
    for (const GpuKernel& kernel : found) {
      if (kernel.packs == preferences_.packs) return {kernel};
    }
    return found;
  }

  [[nodiscard]] std::vector<int> tile_counts(Storage storage, bool clustered,
                                             const GpuKernel& kernel) const {
    std::vector<int> counts;
    if (clustered) {
      for (int size = 2; size <= kMaxClusterSize; ++size) {
        if (gpu_.clusters[size] > 0 && (preferences_.tiles == 0 || size == preferences_.tiles)) {
          counts.push_back(size);
        }
      }
      return counts;
    }
    if (storage != Storage::kSplit) return {1};

    const int64_t step = int64_t{std::min(kernel.resident_threads, kBackwardBlockThreads)} *
                         kernel.packs * kPackSize;
    const int64_t fewest = ceil_div(problem_.width, kernel.loops ? kMaxTileWidth : step);
    const int64_t filling = ceil_div<int64_t>(
        int64_t{16} * gpu_.multiprocessors, std::max<int64_t>(problem_.rows * problem_.groups, 1));
    const int64_t wanted = preferences_.tiles > 0 ? preferences_.tiles
                           : kernel.loops ? std::min(filling, ceil_div(problem_.width, 2 * step))
                                          : 1;
    return {static_cast<int>(std::max({fewest, wanted, int64_t{1}}))};
  }

  // Fills in the block's shape and shared memory. False if the tile does not fit.
  bool lay_out(GpuPlan& plan, int tiles) const {
    const GpuKernel& kernel = plan.kernel;
    GpuGrid& grid = plan.grid;
    grid.tiles = tiles;
    // Tiles start on 128-byte lines wherever the row does.
    grid.tile_width = tiles == 1 ? problem_.width
                                 : round_up<int64_t>(ceil_div<int64_t>(problem_.width, tiles), 64);
    if (grid.tile_width > kMaxTileWidth) return false;
    const auto tile_packs = static_cast<int>(ceil_div<int64_t>(grid.tile_width, kPackSize));

    int lanes = std::max(ceil_div(tile_packs, kernel.packs), kernel.strip);
    const bool one_team = kernel.loops || grid.clustered;
    lanes = lanes > kWarpSize || one_team ? round_up(lanes, kWarpSize)
                                          : static_cast<int>(std::bit_ceil<unsigned>(lanes));
    const int wanted_threads = preferences_.threads > 0 ? round_up(preferences_.threads, kWarpSize)
                               : kernel.loops           ? kLoopingBlockThreads
                               : problem_.backward      ? backward_block_threads(kernel)
                                                        : kForwardBlockThreads;
    const int threads = std::min(wanted_threads, kernel.resident_threads);
    if (kernel.loops) lanes = std::min(lanes, threads);
    if (lanes > kernel.resident_threads) return false;
    const int teams = one_team ? 1 : std::max(threads / lanes, 1);

    const int real_bytes = size_of(accumulation_dtype(problem_.dtype));
    const int warps = lanes * teams / kWarpSize;
    grid.scratch_offset = round_up(kClusterBytes + 2 * kMaxSums * warps * real_bytes, 16);
    const int64_t scratch = grid.keeps_row
                                ? round_up<int64_t>(tile_packs, lanes) * kernel.kept_bytes
                            : problem_.backward ? lanes * teams * kPackSize * real_bytes
                                                : 0;
    if (grid.scratch_offset + scratch > gpu_.shared_bytes_per_block) return false;
    plan.launch = {.threads_x = lanes,
                   .threads_y = teams,
                   .shared_bytes = grid.scratch_offset + static_cast<int>(scratch),
                   .cluster_size = grid.clustered ? tiles : 1};
    return true;
  }

  // Blocks that divide the multiprocessor's threads evenly leave none of its registers idle.
  static int backward_block_threads(const GpuKernel& kernel) {
    return kernel.resident_threads % kBackwardBlockThreads == 0 ? kBackwardBlockThreads : 128;
  }

  [[nodiscard]] int blocks_per_multiprocessor(const GpuPlan& plan) const {
    return std::min(
        {plan.kernel.resident_threads / (plan.launch.threads_x * plan.launch.threads_y),
         gpu_.shared_bytes_per_multiprocessor / (plan.launch.shared_bytes + kReservedSharedBytes),
         kMaxBlocksPerMultiprocessor});
  }

  [[nodiscard]] int64_t resident_blocks(const GpuPlan& plan) const {
    const int size = plan.launch.cluster_size;
    return int64_t{blocks_per_multiprocessor(plan)} *
           (size > 1 ? gpu_.clusters[size] * size : gpu_.multiprocessors);
  }

  // Ranks the plans of one storage; lower is better.
  [[nodiscard]] double cost(const GpuPlan& plan) const {
    const GpuKernel& kernel = plan.kernel;
    const int blocks = blocks_per_multiprocessor(plan);
    const double columns_in_flight = static_cast<double>(resident_blocks(plan)) /
                                     gpu_.multiprocessors * plan.launch.threads_y *
                                     static_cast<double>(plan.grid.tile_width);
    double cost = 1 + 8192 / std::max(columns_in_flight, 1.0);
    if (blocks == 1) cost *= 1.5;
    if (plan.launch.threads_x * kernel.access * size_of(problem_.dtype) < 64) cost *= 1.5;
    return cost * (1 + 0.01 * plan.grid.tiles);
  }

  [[nodiscard]] GpuPlan finish(GpuPlan plan, const char* reason) const {
    plan.reason = reason;
    GpuGrid& grid = plan.grid;
    grid.mask = !problem_.dropout         ? MaskAccess::kNone
                : problem_.backward       ? MaskAccess::kRead
                : plan.kernel.access == 8 ? MaskAccess::kDrawInPlace
                                          : MaskAccess::kDrawFirst;

    const int64_t blocks_per_row = problem_.groups * grid.tiles;
    const int64_t teams = plan.launch.threads_y;
    const int64_t resident_row_blocks =
        std::max<int64_t>(resident_blocks(plan) / blocks_per_row, 1);
    grid.row_blocks = ceil_div(problem_.rows, teams);
    const bool stays = problem_.backward || preferences_.waves > 0 || preferences_.row_blocks > 0;
    if (stays && plan.kernel.stays && problem_.rows > 0) {
      // A block stays for many rows, so that it writes its parameter gradients only once.
      const int64_t steps = grid.row_blocks;
      const int64_t waves = std::max<int64_t>(
          ceil_div(steps, resident_row_blocks * kMaxRowsPerTeam), preferences_.waves);
      const int64_t wanted =
          preferences_.row_blocks > 0 ? preferences_.row_blocks : resident_row_blocks * waves;
      grid.row_blocks = ceil_div(steps, ceil_div(steps, wanted));
    }
    plan.launch.blocks = grid.row_blocks * blocks_per_row;

    const int ahead = preferences_.prefetch.value_or(
        problem_.backward && blocks_per_multiprocessor(plan) == 1 ? 1 : 0);
    grid.prefetch_rows = ahead * teams * std::min(grid.row_blocks, resident_row_blocks);
    return plan;
  }

  const Problem& problem_;
  std::span<const GpuKernel> kernels_;
  const GpuProfile& gpu_;
  const Preferences& preferences_;
};

}  // namespace

GpuPlan plan_for_gpu(const Problem& problem, std::span<const GpuKernel> kernels,
                     const GpuProfile& gpu, const Preferences& preferences) {
  return Planner(problem, kernels, gpu, preferences).plan();
}

}  // namespace fusegrad::row
