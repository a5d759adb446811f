// Chooses the whole form's tile, and how many matrices a block takes.
#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "core/alignment.h"
#include "ops/matmul/direct/whole.h"

namespace fusegrad::matmul::direct {
namespace {

constexpr int64_t kLongestSide = 64;
// Enough that a block's loads repay its barriers.
constexpr int kAmpleKibibytes = 20;
// The blocks that fill a multiprocessor's shared memory should have this many between them.
constexpr int64_t kResidentThreads = 512;

double real(int64_t count) { return static_cast<double>(count); }

bool lies_back_to_back(const Pass& pass) {
  const Axis& batch = pass.kept[2];
  const auto is_run = [&](const void* data, int64_t Axis::*tensor, const Axis& x, const Axis& y) {
    const int64_t last = (x.size - 1) * x.*tensor + (y.size - 1) * y.*tensor;
    return fusegrad::is_aligned(data) && x.*tensor >= 0 && y.*tensor >= 0 &&
           last + 1 == x.size * y.size && batch.*tensor == x.size * y.size;
  };
  return batch.size > 1 && batch.size <= INT32_MAX && pass.kept[3].size == 1 &&
         pass.reduced.size == 1 && pass.c_dtype == pass.dtype && pass.m().b == 0 &&
         pass.n().a == 0 && is_run(pass.a, &Axis::a, pass.m(), pass.k) &&
         is_run(pass.b, &Axis::b, pass.k, pass.n()) && is_run(pass.c, &Axis::c, pass.m(), pass.n());
}

int64_t longest_side(const Pass& pass) {
  return std::max({pass.m().size, pass.n().size, pass.k.size});
}

// Lanes whose accesses to shared memory are `stride` elements apart.
struct Lanes {
  int64_t count = 1;
  int64_t stride = 0;
};

// The passes that a warp's access takes: the most words that it wants from one bank. Only
// neighbouring lanes, which are those of `near`, are seen to share a word.
double wavefronts(int element_bytes, Lanes near, Lanes middle, Lanes far = {}) {
  int words[kWarpSize]{};
  int most = 1;
  int64_t left = kWarpSize;
  int64_t last = -1;
  for (int64_t i = 0; i < far.count && left > 0; ++i) {
    for (int64_t j = 0; j < middle.count && left > 0; ++j, left -= near.count) {
      if (j > 0 && middle.stride == 0) continue;
      for (int64_t k = 0; k < (near.stride == 0 ? 1 : std::min(near.count, left)); ++k) {
        const int64_t word =
            (i * far.stride + j * middle.stride + k * near.stride) * element_bytes / 4;
        if (std::exchange(last, word) != word) most = std::max(most, ++words[word % kWarpSize]);
      }
    }
  }
  return most;
}

// What a multiprocessor spends on one matrix of the batch. The counts of instructions are fitted
// to 80 shapes of 2 to 64 on a side, whose times they give within about 15%.
struct Effort {
  double instructions;
  double wavefronts;
};

Effort effort_of_threads(const Pass& pass) {
  const Axis& m = pass.m();
  const Axis& n = pass.n();
  const auto rows = ceil_div<int64_t>(m.size, kThreadTile);
  const auto columns = ceil_div<int64_t>(n.size, kThreadTile);
  const auto access = [&](int64_t Axis::*tensor) {
    return wavefronts(size_of(pass.dtype), {columns, n.*tensor}, {rows, m.*tensor},
                      {kWarpSize, pass.kept[2].*tensor});
  };
  const double warps = real(rows * columns) / kWarpSize;
  const double loads = real(kThreadTile * pass.k.size) * (access(&Axis::a) + access(&Axis::b));
  const double stores = real(m.size * n.size) / kWarpSize * access(&Axis::c);
  return {warps * (175 + 42 * real(pass.k.size)), warps * loads + stores};
}

Effort effort_of_warps(const Pass& pass, int side) {
  // Of moving 8 x 8 elements.
  const auto square = [&](int64_t Axis::*tensor, const Axis& lines, const Axis& along) {
    const double accesses = has_pairs(along, lines, tensor) ? 1 : 2;
    Lanes near{std::min<int64_t>(ceil_div<int64_t>(along.size, 2), 4), 2 * along.*tensor};
    Lanes far{std::min<int64_t>(lines.size, 8), lines.*tensor};
    if (far.stride < near.stride) std::swap(near, far);
    return Effort{5 * accesses, accesses * wavefronts(2, near, far)};
  };
  const Effort a = square(&Axis::a, pass.m(), pass.k);
  const Effort b = square(&Axis::b, pass.n(), pass.k);
  const Effort c = square(&Axis::c, pass.m(), pass.n());
  const double across = side / 8.0;
  const double deep = real(round_up<int64_t>(pass.k.size, std::min(side, kWarpTile))) / 8;
  const double strips = across * real(ceil_div<int64_t>(pass.m().size, side) *
                                      ceil_div<int64_t>(pass.n().size, side));
  return {strips * (7 + deep * (a.instructions + b.instructions) + across * c.instructions),
          strips * (deep * (a.wavefronts + b.wavefronts) + across * c.wavefronts)};
}

double time_to_multiply(std::span<const Pass> passes, int side, const Chip& chip) {
  double time = 0;
  for (const Pass& pass : passes) {
    const Effort effort =
        side == kThreadTile ? effort_of_threads(pass) : effort_of_warps(pass, side);
    time += std::max(effort.instructions / chip.instruction_rate,
                     effort.wavefronts / chip.wavefront_rate);
  }
  return time;
}

// The side of the quickest tile, and its time.
std::pair<int, double> choose_tile(std::span<const Pass> passes, int64_t longest, const Chip& chip,
                                   const Choices& chosen) {
  std::pair best{kThreadTile, time_to_multiply(passes, kThreadTile, chip)};
  const std::optional<int> forced = chosen.number("tiles");
  if (size_of(passes[0].dtype) != 2 || forced == kThreadTile) return best;
  for (const int side : {kWideWarpTile, kWarpTile, kLoneWarpTile}) {
    if (side == kLoneWarpTile ? longest > side : 2 * longest <= side) continue;
    const double time = time_to_multiply(passes, side, chip);
    if (forced ? side >= forced : time < best.second) best = {side, time};
  }
  return best;
}

}  // namespace

Batches::Batches(std::span<const Pass> passes) {
  for (const Pass& pass : passes) {
    for (const Tensor operand : {Tensor{pass.a, pass.kept[2].a}, Tensor{pass.b, pass.kept[2].b}}) {
      if (std::ranges::count(tensors, operand) == 0) tensors.push_back(operand);
    }
  }
  for (const Pass& pass : passes) tensors.push_back({pass.c, pass.kept[2].c});
  for (const Tensor& each : tensors) bytes += each.size * size_of(passes[0].dtype);
}

int64_t Batches::start_of(const void* data, int64_t size) const {
  return std::accumulate(tensors.begin(), std::ranges::find(tensors, Tensor{data, size}),
                         int64_t{0},
                         [](int64_t sum, const Tensor& each) { return sum + each.size; });
}

std::optional<Plan> plan_whole(std::span<const Pass> passes, const GpuProfile& gpu,
                               const Chip& chip, const Choices& chosen) {
  const int64_t batch = passes[0].kept[2].size;
  int64_t longest = 0;
  for (const Pass& pass : passes) {
    if (!lies_back_to_back(pass) || pass.kept[2].size != batch) return std::nullopt;
    longest = std::max(longest, longest_side(pass));
  }
  const Batches batches(passes);
  const int64_t bytes = batches.bytes;
  const int element_bytes = size_of(passes[0].dtype);
  // This many matrices keep every block's share on 16 bytes.
  int64_t fewest = 1;
  for (const Batches::Tensor& each : batches.tensors) {
    fewest = std::max(fewest, 16 / std::gcd<int64_t>(16, each.size * element_bytes));
  }
  // A second block loads while the first multiplies.
  const int64_t most_bytes = gpu.shared_bytes_per_multiprocessor / 2 - kReservedSharedBytes;
  if (longest > kLongestSide || fewest * bytes > most_bytes) return std::nullopt;

  const auto [side, working] = choose_tile(passes, longest, chip, chosen);
  // A thread's tile is so small that a block needs more matrices to occupy its threads.
  const int kibibytes = kAmpleKibibytes * static_cast<int>(side == kThreadTile ? passes.size() : 1);
  const int64_t ample =
      std::min(chosen.number("chunk").value_or(kibibytes) * int64_t{1024}, most_bytes);
  const int at_once = side == kLoneWarpTile ? 2 : 1;
  const int64_t fitting =
      std::max({std::min(ample / bytes, ceil_div<int64_t>(batch, gpu.multiprocessors)), fewest,
                int64_t{at_once}});
  const int64_t wanted = chosen.number("threads").value_or(
      std::max<int64_t>(kResidentThreads * fitting * bytes / gpu.shared_bytes_per_multiprocessor,
                        side < kWarpTile ? 128 : 64));
  const auto threads =
      static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(wanted, kWarpSize, kThreads)));
  // Each warp gets as many matrices as the others.
  const auto round = static_cast<int64_t>(
      std::bit_floor<uint64_t>(std::min<int64_t>(fitting, at_once * threads / kWarpSize)));
  const int64_t matrices = fitting & -std::max(round, fewest);
  const double moving = real(bytes) / chip.memory_rate;
  const double each = std::max(moving, working) + 0.3 * std::min(moving, working);
  const auto blocks = ceil_div<int64_t>(ceil_div(batch, matrices), gpu.multiprocessors);
  return Plan{.microseconds =
                  chip.direct_launch_time + 2 * chip.load_latency + real(blocks * matrices) * each,
              .form = Form::kWhole,
              .access = 16 / element_bytes,
              .tile = {.columns = side},
              .matrices = static_cast<int>(matrices),
              .threads = threads};
}

}  // namespace fusegrad::matmul::direct
