#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/chips.h"
#include "fusegrad/norm.h"
#include "row/cuda/slab_planner.h"
#include "row/plan.h"

namespace fusegrad::row {
namespace {

// A small block frees its registers as soon as its own rows are done.
constexpr int kSmallBlockThreads = 64;
constexpr int kBlockThreads = 256;
constexpr int kMaxBlocksPerMultiprocessor = 16;
// A thread sums this many rows' parameter gradients at most, which bounds their error.
constexpr int64_t kMaxRowsPerTeam = 1024;
// Columns within a tile are 32-bit numbers, and a thread's count of them is an exact float.
constexpr int64_t kMaxTileWidth = int64_t{1} << 28;

// One block takes this many steps in about the time of launching a kernel to add up several.
constexpr int64_t kStepsOfOneBlock = 4;
// Blocks for each multiprocessor that leave the last wave a small share of the time.
constexpr int64_t kFillingBlocks = 8;
// In narrower rows the edge is too large a share. Fewer rows do not repay the launch that copies
// the parameters.
constexpr int64_t kWidestUnrotated = 64;
constexpr int64_t kFewestRowsRotated = 32;
constexpr int64_t kFewestRowsSplitRotated = 256;

class Planner {
 public:
  Planner(const Problem& problem, std::span<const GpuKernel> kernels, const GpuProfile& gpu,
          const Chip& chip, const Preferences& preferences, bool rotates)
      : problem_(problem),
        kernels_(kernels),
        gpu_(gpu),
        chip_(chip),
        preferences_(preferences),
        rotates_(rotates) {}

  [[nodiscard]] GpuPlan plan() const {
    if (preferences_.storage) {
      if (auto plan = with_storage(*preferences_.storage)) return finish(*plan, "it was asked for");
    }
    if (auto plan = with_storage(Storage::kRegisters)) {
      if (auto slabs = with_storage(Storage::kSlab);
          slabs && !preferences_.storage && slabs_are_quicker(problem_, gpu_, *slabs, *plan)) {
        return finish(*slabs, "the rows are narrow, and fit registers badly");
      }
      return finish(*plan, "the row fits a block's registers");
    }
    const bool few_rows = problem_.rows * problem_.groups * kMaxClusterSize < gpu_.multiprocessors;
    if (!few_rows && !problem_.reads_once) {
      // With a row in registers, a whole cluster waits for the few lanes that have its edge.
      const bool shares = rotates_ && chip_.rows.shares_rotated_rows;
      if (auto plan = shares ? with_storage(Storage::kSharedCluster) : std::nullopt;
          plan && blocks_per_multiprocessor(*plan) > 1) {
        return finish(*plan, "the row is not aligned, and fits a cluster's shared memory");
      }
      if (auto plan = with_storage(Storage::kCluster)) {
        return finish(*plan, "the row fits a cluster's registers");
      }
      if (auto plan = with_storage(Storage::kShared)) {
        return finish(*plan, "the row fits a block's shared memory");
      }
      // A cluster that has its multiprocessors to itself idles while it sums.
      if (auto plan = with_storage(Storage::kSharedCluster);
          plan && blocks_per_multiprocessor(*plan) > 1) {
        return finish(*plan, "the row fits a cluster's shared memory");
      }
    }
    if (problem_.rows * problem_.groups >= kFillingBlocks * gpu_.multiprocessors) {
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
    if (storage == Storage::kSlab) return plan_slabs(problem_, kernels_, gpu_, preferences_);
    const bool clustered = storage == Storage::kCluster || storage == Storage::kSharedCluster;
    const bool loops = storage != Storage::kRegisters && storage != Storage::kCluster &&
                       !(storage == Storage::kSplit && problem_.backward);
    std::optional<GpuPlan> best;
    for (const GpuKernel& kernel : candidates(loops)) {
      for (const int tiles : tile_counts(storage, clustered, kernel)) {
        GpuPlan plan{.storage = storage, .kernel = kernel, .launch = {}, .grid = {}};
        plan.grid.clustered = clustered;
        plan.grid.keeps_row = storage == Storage::kShared || storage == Storage::kSharedCluster;
        if (lay_out(plan, tiles) && (!best || merit(plan) > merit(*best))) best = plan;
      }
    }
    return best;
  }

  // Backward's blocks of rows come in sets of this many, which gives each team rows of one head.
  [[nodiscard]] int period(const GpuPlan& plan) const {
    const int rows = plan.kernel.rotates ? problem_.skew.value_or(Skew{}).period() : 1;
    return rows / std::gcd(rows, plan.launch.threads_y);
  }

  struct Waves {
    int64_t count = 1;
    // Of the rate that the resident blocks would reach without a period.
    double share = 1;
  };

  // Whole sets may leave much of one wave of blocks idle. More waves leave less, but each block
  // writes partial sums, which then cost as much as about five of its rows.
  [[nodiscard]] Waves waves_of_sets(const GpuPlan& plan) const {
    constexpr double kRowsOfOverhead = 5;
    const int64_t resident = resident_blocks(plan) / plan.grid.tiles;
    if (resident == 0 || period(plan) == 1) return {};
    Waves best{1, 0};
    for (int64_t count = 1; count <= period(plan); ++count) {
      const int64_t blocks = count * resident / period(plan) * period(plan);
      const auto rows = static_cast<double>(std::max<int64_t>(problem_.rows, 1));
      const double share =
          static_cast<double>(blocks) / static_cast<double>(count * resident) /
          (1 + kRowsOfOverhead * static_cast<double>((count - 1) * resident) / rows);
      if (share > best.share) best = {count, share};
    }
    return best;
  }

  // A rotated tile's last few columns are in its edge.
  [[nodiscard]] static int packs_of_tile(const GpuPlan& plan) {
    const auto width = static_cast<int>(plan.grid.tile_width);
    return plan.kernel.rotates ? width / kPackSize : ceil_div(width, kPackSize);
  }

  [[nodiscard]] std::vector<GpuKernel> candidates(bool loops) const {
    const int widest = rotates_ ? kPackSize : problem_.widest_access;
    const int limit = preferences_.access > 0 ? std::min(widest, preferences_.access) : widest;
    std::vector<GpuKernel> found;
    found.reserve(kernels_.size());
    for (const GpuKernel& kernel : kernels_) {
      if (kernel.uses_slabs || kernel.loops != loops || kernel.rotates != rotates_ ||
          kernel.access > limit)
        continue;
      if (!found.empty() && kernel.access > found.front().access) found.clear();
      if (found.empty() || kernel.access == found.front().access) found.push_back(kernel);
    }
    const auto keep_if_any = [&](int GpuKernel::*field, int wanted) {
      const auto differs = [&](const GpuKernel& kernel) { return kernel.*field != wanted; };
      if (!std::ranges::all_of(found, differs)) std::erase_if(found, differs);
    };
    keep_if_any(&GpuKernel::packs, preferences_.packs);
    keep_if_any(&GpuKernel::strip, preferences_.strip);
    return found;
  }

  [[nodiscard]] std::vector<int> tile_counts(Storage storage, bool clustered,
                                             const GpuKernel& kernel) const {
    std::vector<int> counts;
    if (storage == Storage::kSharedCluster && rotates_ && preferences_.tiles == 0) {
      // The fewest that let a multiprocessor hold four. Powers of two leave the fewest of them
      // idle.
      const int64_t kept = problem_.width / kPackSize * kernel.kept_bytes;
      const int room = gpu_.shared_bytes_per_multiprocessor / 4 - 2 * kReservedSharedBytes;
      for (int size = 2; size <= kMaxClusterSize; size *= 2) {
        if (gpu_.clusters[size] > 0 && kept <= int64_t{size} * room) return {size};
      }
    }
    if (clustered) {
      for (int size = 2; size <= kMaxClusterSize; ++size) {
        if (gpu_.clusters[size] > 0 && (preferences_.tiles == 0 || size == preferences_.tiles)) {
          counts.push_back(size);
        }
      }
      return counts;
    }
    if (storage != Storage::kSplit) return {1};

    const int64_t step =
        int64_t{std::min(kernel.resident_threads, kBlockThreads)} * kernel.packs * kPackSize;
    const int64_t fewest = ceil_div(problem_.width, kernel.loops ? kMaxTileWidth : step);
    const int64_t filling = kFillingBlocks * gpu_.multiprocessors /
                            std::max<int64_t>(problem_.rows * problem_.groups, 1);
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
    const int tile_packs = packs_of_tile(plan);

    int lanes = std::max(ceil_div(tile_packs, kernel.packs), kernel.strip);
    const bool one_team = kernel.loops || grid.clustered || (kernel.rotates && tiles > 1);
    lanes = lanes > kWarpSize || one_team ? round_up(lanes, kWarpSize)
                                          : static_cast<int>(std::bit_ceil<unsigned>(lanes));
    const int threads =
        std::min(preferences_.threads > 0 ? round_up(preferences_.threads, kWarpSize)
                                          : block_threads(plan, lanes),
                 kernel.resident_threads);
    if (kernel.loops) lanes = std::min(lanes, threads);
    if (lanes > kernel.resident_threads) return false;
    const int teams = one_team ? 1 : std::max(threads / lanes, 1);

    const int real_bytes = size_of(accumulation_dtype(problem_.dtype));
    const int warps = lanes * teams / kWarpSize;
    grid.scratch_offset = round_up(kClusterBytes + 2 * kMaxSums * warps * real_bytes, 16);
    int64_t scratch = 0;
    if (grid.keeps_row) {
      scratch = round_up<int64_t>(tile_packs, lanes) * kernel.kept_bytes;
    } else if (problem_.backward && kernel.rotates) {
      scratch = teams * round_up<int64_t>(grid.tile_width, kPackSize) * real_bytes;
    } else if (problem_.backward) {
      scratch = int64_t{lanes} * teams * kPackSize * real_bytes;
    } else if (mask_access(kernel) == MaskAccess::kDrawFirst && !kernel.loops) {
      scratch = int64_t{teams} * drawn_bytes_of_team(lanes * kernel.packs);
    }
    if (grid.scratch_offset + scratch > gpu_.shared_bytes_per_block) return false;
    plan.launch = {.threads_x = lanes,
                   .threads_y = teams,
                   .shared_bytes = grid.scratch_offset + static_cast<int>(scratch),
                   .cluster_size = grid.clustered ? tiles : 1};
    return true;
  }

  [[nodiscard]] int block_threads(const GpuPlan& plan, int lanes) const {
    const GpuKernel& kernel = plan.kernel;
    if (plan.grid.keeps_row) {
      const int64_t kept =
          std::max<int64_t>(plan.grid.tile_width / kPackSize * kernel.kept_bytes, 1);
      const bool alone = 2 * kept > gpu_.shared_bytes_per_block;
      return alone ? kernel.resident_threads : kBlockThreads;
    }
    if (kernel.loops) return kBlockThreads;
    if (kernel.rotates) return kBlockThreads / 2;
    if (!problem_.backward) return kSmallBlockThreads;
    if (fits_one_block(kernel, lanes)) {
      const int64_t wanted = std::max<int64_t>(problem_.rows, 1) * lanes;
      return static_cast<int>(
          std::min<int64_t>(round_up<int64_t>(wanted, kWarpSize), kernel.resident_threads));
    }
    // Teams in one block keep in step, and so do not flood the cache when they also prefetch.
    if (lanes > kWarpSize && has_ample_loads(plan, lanes)) return kernel.resident_threads;
    if (prefetches(plan, lanes)) {
      return floods(plan, lanes) ? kernel.resident_threads : kSmallBlockThreads;
    }
    // Large blocks write fewer partial sums, but share out a few steps less evenly.
    if (kernel.strip == 1 && steps_for_each_team(kernel, lanes) >= 16)
      return kernel.resident_threads;
    // Blocks that divide the multiprocessor's threads evenly leave none of its registers idle.
    return kernel.resident_threads % kBlockThreads == 0 ? kBlockThreads : kBlockThreads / 2;
  }

  [[nodiscard]] bool fits_one_block(const GpuKernel& kernel, int lanes) const {
    return problem_.rows <= kStepsOfOneBlock * (kernel.resident_threads / lanes);
  }

  [[nodiscard]] int64_t steps_for_each_team(const GpuKernel& kernel, int lanes) const {
    return problem_.rows * problem_.groups * lanes / kernel.resident_threads / gpu_.multiprocessors;
  }

  [[nodiscard]] static int64_t bytes_in_flight(const GpuPlan& plan, int lanes) {
    const int64_t teams = plan.kernel.resident_threads / lanes;
    return teams * plan.grid.tile_width / kPackSize * plan.kernel.loaded_bytes;
  }

  [[nodiscard]] bool has_ample_loads(const GpuPlan& plan, int lanes) const {
    return bytes_in_flight(plan, lanes) >= chip_.rows.ample_bytes_in_flight;
  }

  // A backward that reads two aligned operands does so little else that it can outrun the memory.
  [[nodiscard]] bool floods(const GpuPlan& plan, int lanes) const {
    const int element_bytes = size_of(problem_.dtype);
    return problem_.backward && plan.storage == Storage::kRegisters && !plan.kernel.rotates &&
           plan.kernel.access * element_bytes == 16 &&
           plan.kernel.loaded_bytes <= 2 * kPackSize * element_bytes &&
           bytes_in_flight(plan, lanes) >= chip_.rows.flooding_bytes_in_flight;
  }

  // Prefetching keeps the memory busy while a team sums, at the price of some instructions.
  [[nodiscard]] bool prefetches(const GpuPlan& plan, int lanes) const {
    if (plan.kernel.loops) return false;
    if (problem_.dtype == DType::kFloat32 && floods(plan, lanes)) {
      return !has_ample_loads(plan, lanes);
    }
    if (lanes > kWarpSize || (plan.kernel.rotates && problem_.backward)) return true;
    const bool narrow = plan.kernel.access * size_of(problem_.dtype) < 16;
    if (problem_.backward) return !(narrow && problem_.dropout) && !has_ample_loads(plan, lanes);
    if (narrow || problem_.reads_once || steps_for_each_team(plan.kernel, lanes) < 4) return false;
    return lanes == kWarpSize || !has_ample_loads(plan, lanes);
  }

  [[nodiscard]] MaskAccess mask_access(const GpuKernel& kernel) const {
    if (!problem_.dropout) return MaskAccess::kNone;
    if (problem_.backward) return MaskAccess::kRead;
    return kernel.access == kPackSize ? MaskAccess::kDrawInPlace : MaskAccess::kDrawFirst;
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

  // Ranks the plans of one storage by the columns that a multiprocessor finishes in a unit of time:
  // those that it holds, over a thread's work on a row. Addresses and sums cost about as much as
  // three packs. Ties go to the first plan, which has the fewest packs and tiles.
  [[nodiscard]] double merit(const GpuPlan& plan) const {
    constexpr double kPacksOfOverhead = 3;
    const int lanes = plan.launch.threads_x;
    const int64_t width = plan.grid.tile_width;
    const double held = static_cast<double>(resident_blocks(plan) * plan.launch.threads_y * width) /
                        gpu_.multiprocessors;
    const auto packs = static_cast<double>(ceil_div(packs_of_tile(plan), lanes));
    double rate = held / (kPacksOfOverhead + packs);
    // So few lanes come back to each cache line many times.
    if (lanes < packs) rate /= 2;
    // The plain kernel works out each column's address, which weighs most on 16-bit floats.
    const bool plain = plan.kernel.access == 1 && plan.kernel.strip == 1;
    if (plain && lanes > kWarpSize && size_of(problem_.dtype) == 2) rate *= 0.75;
    if (plan.storage == Storage::kCluster) {
      // More blocks on the others do not make up for multiprocessors that this size leaves idle.
      const int size = plan.launch.cluster_size;
      rate *= std::sqrt(static_cast<double>(gpu_.clusters[size] * size) / gpu_.multiprocessors);
    }
    // All of a cluster's blocks wait for the one that has the edge.
    if (plan.kernel.rotates && problem_.backward) rate /= 1 + 0.03 * plan.launch.cluster_size;
    if (problem_.backward) return rate * waves_of_sets(plan).share;
    // A block's loads pause while it sums, and only other blocks can fill the gap.
    const int blocks = blocks_per_multiprocessor(plan);
    return rate * blocks / (blocks + 0.5);
  }

  [[nodiscard]] GpuPlan finish(GpuPlan plan, const char* reason) const {
    plan.reason = reason;
    GpuGrid& grid = plan.grid;
    grid.mask = mask_access(plan.kernel);
    grid.skew = problem_.skew.value_or(Skew{});
    if (plan.launch.threads_x < kWarpSize) {
      grid.dealt_rows_log2 = std::countr_zero<unsigned>(kWarpSize / plan.launch.threads_x);
    }

    const int64_t blocks_per_row = problem_.groups * grid.tiles;
    const int64_t teams = plan.launch.threads_y;
    const int64_t resident_row_blocks =
        std::max<int64_t>(resident_blocks(plan) / blocks_per_row, 1);
    grid.row_blocks = ceil_div(problem_.rows, teams);
    if (problem_.backward && problem_.rows > 0) {
      // A block stays for many rows, so that it writes its parameter gradients only once.
      const int64_t steps = grid.row_blocks;
      const int64_t waves = std::max(ceil_div(steps, resident_row_blocks * kMaxRowsPerTeam),
                                     waves_of_sets(plan).count);
      const int64_t wanted = preferences_.row_blocks > 0 ? preferences_.row_blocks
                             : steps <= kStepsOfOneBlock ? 1
                                                         : resident_row_blocks * waves;
      const auto sets = ceil_div<int64_t>(steps, period(plan));
      const int64_t wanted_sets = std::max<int64_t>(wanted / period(plan), 1);
      grid.row_blocks = ceil_div(sets, ceil_div(sets, wanted_sets)) * period(plan);
    }
    plan.launch.blocks = grid.row_blocks * blocks_per_row;
    if (plan.storage == Storage::kSlab) return plan;

    const int ahead = preferences_.prefetch.value_or(
        prefetches(plan, plan.launch.threads_x) ? chip_.rows.prefetch_kibibytes : 0);
    if (ahead > 0 && problem_.backward) {
      const bool in_waves_of_sets = waves_of_sets(plan).count > 1;
      grid.prefetch_rows =
          teams *
          (in_waves_of_sets ? grid.row_blocks : std::min(grid.row_blocks, resident_row_blocks));
    } else if (ahead > 0 && problem_.width > 0) {
      const int64_t row_bytes =
          problem_.groups * ceil_div<int64_t>(problem_.width, kPackSize) * plan.kernel.loaded_bytes;
      grid.prefetch_rows = ceil_div(int64_t{ahead} * 1024 * gpu_.multiprocessors, row_bytes);
    }
    return plan;
  }

  const Problem& problem_;
  std::span<const GpuKernel> kernels_;
  const GpuProfile& gpu_;
  const Chip& chip_;
  const Preferences& preferences_;
  bool rotates_;
};

bool repays_rotation(const Problem& problem) {
  // Backward does better on pairs of columns, while they keep most of a team's lanes busy.
  const bool fills_lanes =
      problem.width < 2 * kWidestUnrotated ||
      (problem.width > 3 * kWidestUnrotated && problem.width < 4 * kWidestUnrotated);
  if (problem.backward && problem.widest_access > 1 && fills_lanes) return false;
  return problem.width > kWidestUnrotated && problem.rows >= kFewestRowsRotated &&
         repays_slow_start(problem);
}

}  // namespace

GpuPlan plan_for_gpu(const Problem& problem, std::span<const GpuKernel> kernels,
                     const GpuProfile& gpu, const Chip& chip, const Preferences& preferences) {
  const bool can_rotate = problem.skew && problem.widest_access < kPackSize &&
                          problem.width >= kPackSize && problem.width <= INT32_MAX / 2 &&
                          preferences.access == 0 &&
                          std::ranges::any_of(kernels, &GpuKernel::rotates);
  if (can_rotate && preferences.rotate.value_or(repays_rotation(problem))) {
    const GpuPlan plan = Planner(problem, kernels, gpu, chip, preferences, true).plan();
    // A split row has few blocks of rows, and each head needs its own. That pays only where the
    // other way is a column at a time.
    const bool repays_split = problem.widest_access == 1 && problem.rows >= kFewestRowsSplitRotated;
    if (preferences.rotate || !problem.backward || plan.storage != Storage::kSplit ||
        repays_split) {
      return plan;
    }
  }
  return Planner(problem, kernels, gpu, chip, preferences, false).plan();
}

}  // namespace fusegrad::row
