// The dot products and the queries' gradient from one read of the candidates' rows.
//
// That gradient is the rows' sum under the softmax. As in attention, a team keeps the sum relative
// to the largest score so far, and rescales it when a larger one comes.
#include "core/cuda/reduce.h"
#include "core/cuda/run.h"
#include "ops/sampled_softmax/softmax.h"

namespace fusegrad::sampled_softmax::gpu {
namespace {

constexpr int kThreads = 128;
// Candidates in flight. Lane x does the scalar work of number x % 4.
constexpr int kIds = 4;
// A lane's share of a row.
constexpr int kRuns = 2;
// A team adds its batches one after another, so this bounds the error.
constexpr int64_t kMostCandidates = 1025;

template <class T, int kAccess>
struct Share {
  using Run = cuda::Run<T, kAccess>;
  static constexpr int kCount = kRuns * kAccess;

  Run runs[kRuns]{};

  static FUSEGRAD_DEVICE int column(int run) {
    return (run * cuda::threads_x() + cuda::thread_x()) * kAccess;
  }

  FUSEGRAD_DEVICE void load(const T* row, int width) {
    for (int run = 0; run < kRuns; ++run) {
      if (column(run) < width) runs[run] = Run::load(row + column(run));
    }
  }

  FUSEGRAD_DEVICE float operator[](int i) const { return runs[i / kAccess][i % kAccess]; }
};

template <class T, int kAccess>
FUSEGRAD_KERNEL_FOR(kThreads, kAccess == 8 ? 3 : 5)
attend_kernel(FUSEGRAD_CONSTANT Attend pass) {
  using Row = Share<T, kAccess>;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const embedding::Dot& dot = pass.dot;
  const int64_t team = int64_t{cuda::block_index()} * cuda::threads_y() + cuda::thread_y();
  const Rule& rule = pass.softmax.rule;
  const int64_t query_index = team < rule.positives.count ? team : 0;
  const int64_t origin = query_index * dot.group;
  const auto group = static_cast<int>(dot.group);
  const auto width = static_cast<int>(dot.width);
  const auto sharpness = rule.sharpness.as<float>();
  const int mine = cuda::thread_x() % kIds;
  const int first_lane = (cuda::thread_y() * cuda::threads_x()) % kWarpSize;
  // A team with nothing to do keeps in step with its warp's others, on the table's first row.
  const auto id_at = [&](int candidate) {
    return greater<int64_t>(dot.ids[origin + lesser(candidate, group - 1)], 0);
  };
  const bool is_ignored = dot.ids[origin] == embedding::kGap;
  const bool live = team == query_index && !is_ignored;
  if (team == query_index && is_ignored) {
    for (int i = cuda::thread_x(); i < width; i += cuda::threads_x()) {
      pass.query_slopes[query_index * width + i] = 0;
    }
  }
  if (cuda::ballot(live) == 0) return;

  Row query;
  query.load(dot.queries.at<T>(query_index), width);
  const int64_t positive = rule.positives[query_index];
  const auto positive_row = [&] { return dot.row_of<T>(dot.ids[origin], query_index); };
  float sums[Row::kCount]{};
  float others = 0;
  float top = 0;
  float positive_score = 0;
  float positive_scale = 1;
  int64_t next_id = id_at(mine);
  for (int first = 0; first < group; first += kIds) {
    const int64_t id = next_id;
    Row rows[kIds];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kIds; ++i) {
      const T* row = dot.table.at<T>(cuda::shuffle_from(id, first_lane + i));
      rows[i].load(i == 0 && first == 0 ? positive_row() : row, width);
    }
    const int candidate = first + mine;
    const int index = lesser(candidate, group - 1);
    const auto correction = pass.softmax.correction<float>(query_index, index, id, positive);
    next_id = id_at(candidate + kIds);
    float dots[kIds]{};
    float squares[kIds]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kIds; ++i) {
      for (int j = 0; j < Row::kCount; ++j) {
        dots[i] = std::fma(rows[i][j], query[j], dots[i]);
        squares[i] = std::fma(rows[i][j], rows[i][j], squares[i]);
      }
    }
    const float product = cuda::sum_four_across(dots);
    const float square = dot.scales != nullptr ? cuda::sum_four_across(squares) : 0;
    const auto scaled = dot.scaled<T>(origin + index, embedding::Products<float>{product, square});
    if (live && cuda::thread_x() < kIds && candidate < group) {
      dot.record(origin + candidate, scaled);
    }
    const float score = pass.softmax.score(scaled.dot, correction);
    if (first == 0) {
      top = positive_score = cuda::shuffle_from(score, first_lane);
      positive_scale = cuda::shuffle_from(scaled.scale, first_lane);
    }

    const bool is_negative = candidate < group && candidate > 0;
    float new_top = is_negative ? greater(top, score) : top;
    for (const int mask : {1, 2}) new_top = greater(new_top, cuda::shuffle_xor(new_top, mask));
    const float decay = std::exp((top - new_top) * sharpness);
    const float odds = is_negative ? std::exp((score - new_top) * sharpness) : 0;
    top = new_top;
    others = std::fma(others, decay, odds);
    const float weight = correction.is_hit ? 0 : odds * scaled.scale;
    float batch[Row::kCount]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kIds; ++i) {
      const float factor = cuda::shuffle_from(weight, first_lane + i);
      for (int j = 0; j < Row::kCount; ++j) batch[j] = std::fma(rows[i][j], factor, batch[j]);
    }
    for (int j = 0; j < Row::kCount; ++j) sums[j] = std::fma(sums[j], decay, batch[j]);
  }

  for (const int mask : {1, 2}) others += cuda::shuffle_xor(others, mask);
  if (!live) return;
  const float total = std::exp((positive_score - top) * sharpness) + others;
  const float slope = rule.share_of<float>(query_index) * sharpness / total;
  Row row;
  row.load(positive_row(), width);
  FUSEGRAD_UNROLL
  for (int run = 0; run < kRuns; ++run) {
    if (Row::column(run) >= width) break;
    float slopes[kAccess];
    for (int j = 0; j < kAccess; ++j) {
      slopes[j] =
          slope * std::fma(row.runs[run][j], -others * positive_scale, sums[run * kAccess + j]);
    }
    cuda::Run<float, kAccess>::rounded(slopes).store(pass.query_slopes + query_index * width +
                                                     Row::column(run));
  }
}

}  // namespace

bool can_attend(DType dtype, const embedding::Dot& dot) {
  // A batch is filled up with the last negative, so there must be one.
  return dtype != DType::kFloat64 && dot.group > 1 && dot.group <= kMostCandidates &&
         dot.width <= kWarpSize * kRuns * dot.access;
}

void run(const Context& context, DType dtype, const Attend& pass) {
  const embedding::Dot& dot = pass.dot;
  const cuda::Kernel kernel =
      cuda::with_run_type(dtype, dot.access, [](auto zero, auto access) -> cuda::Kernel {
        if constexpr (sizeof(zero) == 8) {
          return nullptr;
        } else {
          return cuda::handle_of<&attend_kernel<decltype(zero), decltype(access)::value>>();
        }
      });
  const auto lanes = greater<int64_t>(ceil_div<int64_t>(dot.width, kRuns * dot.access), kIds);
  cuda::launch(context, kernel,
               cuda::launch_of_teams(pass.softmax.rule.positives.count, lanes, kThreads), pass);
}

}  // namespace fusegrad::sampled_softmax::gpu
