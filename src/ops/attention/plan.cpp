#include "ops/attention/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <stdexcept>

#include "core/cuda/runtime.h"
#include "fusegrad/norm.h"

namespace fusegrad::attention::gpu {
namespace {

constexpr std::array<std::string_view, 3> kArithmeticNames{"wgmma", "mma", "fma"};
// From this length on, two warpgroups share their walked tiles, which halves the reads from L2.
// Below it, the rows past a sequence's end would cost them more.
constexpr int kLongSequence = 512;

int widest_of(const Side& side) { return std::max(side.scoring.width, side.values.width); }

bool suits_tma(const Rows& rows, const Sequences& sequences) {
  const int64_t outer = sequences.is_jagged() ? rows.start_stride : rows.sequence_stride;
  return rows.access_bytes == 16 && rows.width > 0 &&
         std::min({outer, rows.row_stride, rows.head_stride}) > 0 &&
         std::max({outer, rows.row_stride, rows.head_stride}) < kWrappingStride;
}

bool takes_wgmma(const Problem& problem, const Sweep& sweep, const GpuProfile& gpu,
                 const Choices& chosen) {
  const auto forced = chosen.one_of<Arithmetic>("arithmetic", kArithmeticNames);
  const Sequences& all = problem.sequences;
  const auto suits = [&](const Rows& rows) { return suits_tma(rows, all); };
  // TMA's coordinates have 32 bits.
  return forced.value_or(Arithmetic::kWgmma) == Arithmetic::kWgmma && gpu.has_tiles &&
         size_of(problem.dtype) == 2 && all.rows > 0 && all.rows < INT32_MAX &&
         all.max_length > 0 && suits(sweep.own.scoring) && suits(sweep.walked.scoring) &&
         suits(sweep.walked.values) && (!sweep.sums_scoring() || suits(sweep.own.values));
}

// Each thread keeps the bias of its pairs in shared memory.
int pair_bytes(const Problem& problem, int rows, int step) {
  return problem.has_pair_inputs() ? rows * step * size_of(accumulation_dtype(problem.dtype)) : 0;
}

std::optional<Plan> plan_wgmma(const Problem& problem, const Sweep& sweep, const GpuProfile& gpu,
                               const Choices& chosen) {
  constexpr int kTile = cuda::kTileSize;
  const auto width =
      static_cast<int>(std::bit_ceil<unsigned>(std::max(widest_of(sweep.walked), kTile)));
  const int usual_rows = problem.sequences.max_length >= kLongSequence ? 2 * kTile : kTile;
  const int most_rows = std::clamp(chosen.number("threads").value_or(2 * usual_rows) / 2 / kTile, 1,
                                   kMostWarpgroups) *
                        kTile;
  for (int rows = most_rows; rows >= kTile; rows /= 2) {
    const int usual_stages = rows > kTile ? kMostStages : 2;
    const int fixed = rows * (sweep.sums_scoring() ? 2 : 1) * width * 2 +
                      pair_bytes(problem, rows, kTile) + kSpareBytes;
    const int stage = 2 * kTile * width * 2;
    const int wanted = std::clamp(chosen.number("stages").value_or(usual_stages), 2, kMostStages);
    const int stages = std::min(wanted, (gpu.shared_bytes_per_block - fixed) / stage);
    if (stages >= 2) return Plan{Arithmetic::kWgmma, width, rows, stages, fixed + stages * stage};
  }
  return std::nullopt;
}

// The largest block that fits. A bias pass has one stage, and a tile of the scores' gradients.
Plan plan_warps(const Problem& problem, const Sweep& sweep, bool is_bias_pass,
                const GpuProfile& gpu, const Choices& chosen) {
  const int bytes = size_of(problem.dtype);
  const int scoring = pitch_of(sweep.walked.scoring.width * bytes);
  const int both = scoring + pitch_of(sweep.walked.values.width * bytes);
  const int own = is_bias_pass || sweep.sums_scoring() ? both : scoring;
  const auto warps = static_cast<unsigned>(chosen.number("threads").value_or(1024) / kWarpSize);
  const int most_rows =
      static_cast<int>(std::bit_floor(std::clamp<unsigned>(warps, 1, kMostWarps))) * kWarpRows;
  const int most_stages = is_bias_pass ? 1 : std::clamp(chosen.number("stages").value_or(2), 1, 2);
  const int summed = (sweep.sums_scoring() ? sweep.sums.scoring : sweep.sums.values).width;
  for (const Arithmetic arithmetic : {Arithmetic::kMma, Arithmetic::kFma}) {
    const bool is_mma = arithmetic == Arithmetic::kMma;
    if (is_mma ? bytes == 8 || (bytes == 4 && !problem.allows_tf32) : bytes == 2) continue;
    const int step = step_of(arithmetic, bytes);
    for (int rows = most_rows; rows >= kWarpRows; rows /= 2) {
      const int gradients = is_bias_pass ? rows * (step + 1) * std::max(bytes, 4) : 0;
      for (int stages = most_stages; stages >= 1; --stages) {
        const int shared =
            rows * own + stages * step * both + pair_bytes(problem, rows, step) + gradients;
        if (shared > gpu.shared_bytes_per_block) continue;
        return {arithmetic, is_mma && summed > kNarrow ? kWide : kNarrow, rows, stages, shared};
      }
    }
  }
  throw std::runtime_error("hstu_attention: this GPU has too little shared memory for these heads");
}

}  // namespace

bool takes_both_sums(const Problem& problem, const Sweep& sweep, const GpuProfile& gpu,
                     const Choices& chosen) {
  const Arithmetic arithmetic = plan_sweep(problem, sweep, gpu, chosen).arithmetic;
  return arithmetic != Arithmetic::kFma &&
         widest_of(sweep.walked) <= (arithmetic == Arithmetic::kWgmma ? kWide : kNarrow);
}

Plan plan_sweep(const Problem& problem, const Sweep& sweep, const GpuProfile& gpu,
                const Choices& chosen) {
  if (takes_wgmma(problem, sweep, gpu, chosen)) {
    if (const auto plan = plan_wgmma(problem, sweep, gpu, chosen)) return *plan;
  }
  return plan_warps(problem, sweep, false, gpu, chosen);
}

Plan plan_bias_pass(const Problem& problem, const Sweep& sweep, const GpuProfile& gpu) {
  return plan_warps(problem, sweep, true, gpu, {});
}

std::string describe(const Plan& plan) {
  return text(kArithmeticNames[static_cast<int>(plan.arithmetic)], ", ", plan.rows, " rows and ",
              plan.width, " columns a block, ", plan.stages, " stages, ", plan.shared_bytes,
              " bytes of shared memory");
}

}  // namespace fusegrad::attention::gpu
