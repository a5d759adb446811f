// The tiled kernels of linear_cross_entropy, on the emulator, against their formulas in double.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "core/cuda/mma.h"
#include "ops/linear_cross_entropy/hopper/products.h"
#include "ops/linear_cross_entropy/sweeps/sweeps.h"
#include "support.h"

namespace fusegrad::cross_entropy {
namespace {

using enum sweeps::Arithmetic;
using testing::Owned;
using testing::Values;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Case {
  DType dtype;
  int rows;
  int count;
  int classes;
  int width;
  int workers;
  bool is_reversed;
  sweeps::Arithmetic arithmetic = kWgmma;

  // Of a weight, when it becomes a factor.
  [[nodiscard]] double rounding() const {
    return arithmetic == kSplit ? 0x1p-20 : dtype == DType::kBFloat16 ? 0x1p-8 : 0x1p-11;
  }

  friend std::ostream& operator<<(std::ostream& out, const Case& each) {
    return out << each.count << "x" << each.classes << "x" << each.width << "by"
               << static_cast<int>(each.arithmetic);
  }
};

class KernelTest : public ::testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    emulator::Settings& settings = emulator::settings();
    settings.reversed = GetParam().is_reversed;
    settings.gpu.multiprocessors = settings.gpu.clusters[2] = GetParam().workers;
  }

  void TearDown() override { emulator::settings() = {}; }

  // Zeros from row `count` on.
  static Owned random_rows(int rows, int count, int columns) {
    Owned matrix = Owned::random({GetParam().dtype, {rows, columns}});
    const Values values = matrix.values();
    for (int i = 0; i < rows * columns; ++i) {
      const auto value = static_cast<float>(i < count * columns ? values[i] : 0);
      store_as(GetParam().dtype, matrix.view().mutable_data(), i, value);
    }
    return matrix;
  }

  const Context context_{Device::kCuda};
};

float* floats_of(const Owned& tensor) { return static_cast<float*>(tensor.view().mutable_data()); }

// A sum of `terms(0)` to `terms(count - 1)`, of which each may be off by the share `error`.
template <class Terms>
::testing::AssertionResult is_sum(double actual, int count, double error, Terms terms) {
  double sum = 0;
  double size = 0;
  for (int i = 0; i < count; ++i) {
    sum += terms(i);
    size += std::abs(terms(i));
  }
  if (std::abs(actual - sum) <= error * size) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << actual << " is not " << sum;
}

using Sweeps = KernelTest;

TEST_P(Sweeps, MatchTheFormula) {
  const Case& each = GetParam();
  const int classes = each.classes;
  const int width = each.width;
  const Owned x = random_rows(each.rows, each.count, width);
  const Owned weight = random_rows(classes, classes, width);
  const Owned bias = Owned::random({DType::kFloat32, {classes}});
  const bool has_bias = each.is_reversed;
  const float scale = (has_bias ? -1.0F : 1.0F) / std::sqrt(static_cast<float>(width));
  std::vector<int32_t> targets(each.rows);
  for (int i = 0; i < each.rows; ++i) targets[i] = i * 37 % (classes + 1) - 1;
  const sweeps::Logits logits{each.dtype,     each.rows,
                              classes,        width,
                              &each.count,    x.view().data,
                              width,          weight.view().data,
                              width,          has_bias ? floats_of(bias) : nullptr,
                              targets.data(), scale,
                              each.arithmetic};

  const Owned tops({DType::kFloat32, {each.count}});
  const Owned totals({DType::kFloat32, {each.count}});
  const Owned target_logits({DType::kFloat32, {each.count}});
  const Owned mean_rows({DType::kFloat32, {each.count, width}});
  summarise(context_, logits,
            {floats_of(tops), floats_of(totals), floats_of(target_logits), floats_of(mean_rows)});

  // So small that float16 would lose them unscaled.
  const Owned upstream = Owned::random({DType::kFloat32, {2, each.count}});
  float* of_tops = floats_of(upstream);
  for (int i = 0; i < 2 * each.count; ++i) of_tops[i] *= 1e-7F;
  const float* of_targets = of_tops + each.count;
  const Owned d_weight(
      {each.dtype == DType::kBFloat16 ? each.dtype : DType::kFloat32, {classes, width}});
  const Owned d_bias({DType::kFloat32, {classes}});
  differentiate_head(context_, logits, {floats_of(tops), of_tops, of_targets},
                     {d_weight.view().mutable_data(), d_weight.view().dtype, floats_of(d_bias)});

  const auto factors_in = [&](const Owned& matrix) {
    Values values = matrix.values();
    if (each.dtype != DType::kFloat32 || each.arithmetic == kSplit) return values;
    for (double& value : values) value = bit_cast<float>(cuda::to_tf32(static_cast<float>(value)));
    return values;
  };
  const Values xs = factors_in(x);
  const Values weights = factors_in(weight);
  std::vector<Values> slopes;
  for (int i = 0; i < each.count; ++i) {
    Values& shares = slopes.emplace_back(classes);
    double target_logit = -kInfinity;
    for (int c = 0; c < classes; ++c) {
      double logit = has_bias ? floats_of(bias)[c] : 0;
      for (int k = 0; k < width; ++k) logit += xs[i * width + k] * weights[c * width + k];
      if (c == targets[i]) target_logit = scale * logit;
      shares[c] = c == targets[i] ? 0 : std::exp(scale * logit);
    }
    const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
    const double top = std::exp(floats_of(tops)[i]);
    ASSERT_NEAR(top, std::ranges::max(shares), 1e-5 * top) << i;
    ASSERT_NEAR(top * floats_of(totals)[i], total, 1e-5 * total) << i;
    ASSERT_NEAR(std::exp(floats_of(target_logits)[i]), std::exp(target_logit),
                1e-5 * std::exp(target_logit));
    for (double& share : shares) share = total == 0 ? 0 : share / total;
    for (int k = 0; k < width; ++k) {
      ASSERT_TRUE(is_sum(floats_of(mean_rows)[i * width + k], classes, each.rounding() + 2e-6,
                         [&](int c) { return shares[c] * weights[c * width + k]; }));
    }
    for (int c = 0; c < classes; ++c) {
      shares[c] =
          scale * (c == targets[i] ? of_targets[i]
                                   : of_tops[i] * (total == 0 ? 0 : shares[c] * total / top));
    }
  }
  const Values d_weights = d_weight.values();
  for (int c = 0; c < classes; ++c) {
    ASSERT_TRUE(is_sum(floats_of(d_bias)[c], each.count, each.rounding() + 2e-6,
                       [&](int i) { return slopes[i][c]; }));
    for (int k = 0; k < width; ++k) {
      ASSERT_TRUE(is_sum(d_weights[c * width + k], each.count, 2 * each.rounding(),
                         [&](int i) { return slopes[i][c] * xs[i * width + k]; }));
    }
  }
}

TEST_P(Sweeps, GiveTheTopClassItsWholeSlopeAtAnySize) {
  const Case& each = GetParam();
  const Owned x = random_rows(each.rows, each.count, each.width);
  const Owned weight = random_rows(each.classes, each.classes, each.width);
  const std::vector<int32_t> targets(each.rows, -1);
  const Owned floats({DType::kFloat32, {5, each.rows}});
  const auto list = [&](int64_t index) { return floats_of(floats) + index * each.rows; };
  const Owned d_bias({DType::kFloat32, {each.classes}});
  for (const float scale : {3e3F, 1e7F, 1e12F}) {
    const sweeps::Logits logits{each.dtype,     each.rows,     each.classes,   each.width,
                                &each.count,    x.view().data, each.width,     weight.view().data,
                                each.width,     nullptr,       targets.data(), scale,
                                each.arithmetic};
    summarise(context_, logits, {list(0), list(1), list(2), nullptr});
    // Each row's slopes then add up to -0.3.
    for (int i = 0; i < each.count; ++i) list(3)[i] = -0.3F / scale / list(1)[i];
    std::fill_n(list(4), each.count, 0.0F);
    differentiate_head(context_, logits, {list(0), list(3), list(4)},
                       {nullptr, DType::kFloat32, floats_of(d_bias)});
    const Values sums = d_bias.values();
    EXPECT_NEAR(std::accumulate(sums.begin(), sums.end(), 0.0), -0.3 * each.count,
                (0.3 * each.rounding() + 1e-4) * each.count)
        << scale;
  }
}

// Whole tiles at each width; classes cut into pieces; rows cut; one class; no row that counts.
INSTANTIATE_TEST_SUITE_P(Cases, Sweeps,
                         ::testing::Values(Case{DType::kBFloat16, 300, 131, 129, 8, 1, false},
                                           Case{DType::kFloat16, 70, 70, 130, 72, 2, true},
                                           Case{DType::kBFloat16, 9, 9, 260, 200, 2, true},
                                           Case{DType::kFloat16, 5, 3, 700, 16, 3, false},
                                           Case{DType::kBFloat16, 700, 690, 5, 8, 3, true},
                                           Case{DType::kFloat16, 4, 4, 1, 8, 2, false},
                                           Case{DType::kFloat16, 4, 0, 3, 8, 2, true}));

INSTANTIATE_TEST_SUITE_P(OnAnyGpu, Sweeps,
                         ::testing::Values(Case{DType::kBFloat16, 300, 131, 65, 8, 1, false, kMma},
                                           Case{DType::kFloat16, 70, 70, 34, 72, 1, true, kMma},
                                           Case{DType::kBFloat16, 9, 9, 70, 200, 1, true, kMma},
                                           Case{DType::kFloat32, 5, 3, 900, 12, 2, false, kMma},
                                           Case{DType::kFloat32, 66, 65, 33, 100, 1, true, kMma},
                                           Case{DType::kFloat32, 400, 390, 5, 4, 1, true, kSplit},
                                           Case{DType::kFloat32, 7, 7, 67, 68, 1, false, kSplit},
                                           Case{DType::kFloat32, 4, 4, 1, 8, 1, false, kSplit},
                                           Case{DType::kFloat32, 4, 0, 3, 8, 1, true, kMma}));

using Products = KernelTest;

TEST_P(Products, MatchTheFormula) {
  const Case& each = GetParam();
  const int classes = each.classes;
  const int width = each.width;
  const int stride = round_up(classes, 8);
  const Owned x = random_rows(each.rows, each.count, width);
  const Owned weight = random_rows(classes, classes, width);
  const auto spare_rows = static_cast<int>(ceil_div<int64_t>(
      hopper::spare_bytes(context_, each.rows, classes, width), int64_t{2} * stride));
  const Owned slopes = random_rows(each.rows + spare_rows, each.count, stride);
  const int32_t count = 1000 + each.count;
  const hopper::Chunk chunk{
      each.dtype,
      {each.rows, &count, 1000},
      classes,
      width,
      {x.view().data, width},
      {weight.view().data, width},
      {slopes.view().data, stride},
      static_cast<uint16_t*>(slopes.view().mutable_data()) + slopes.view().numel()};
  const Owned d_x({DType::kFloat32, {each.count, width}});
  const Owned d_weight({DType::kFloat32, {classes, width}});
  find_logits(context_, chunk);
  find_d_x(context_, chunk, floats_of(d_x), width);
  find_d_weight(context_, chunk, floats_of(d_weight), width, false);
  find_d_weight(context_, chunk, floats_of(d_weight), width, true);

  const Values xs = x.values();
  const Values weights = weight.values();
  const Values logits = slopes.values();
  for (int i = 0; i < each.count; ++i) {
    for (int c = 0; c < classes; ++c) {
      ASSERT_TRUE(is_sum(logits[i * stride + c], width, each.rounding(),
                         [&](int k) { return xs[i * width + k] * weights[c * width + k]; }));
    }
    for (int k = 0; k < width; ++k) {
      ASSERT_TRUE(is_sum(floats_of(d_x)[i * width + k], classes, 1e-5,
                         [&](int c) { return logits[i * stride + c] * weights[c * width + k]; }));
    }
  }
  for (int i = 0; i < classes * width; ++i) {
    ASSERT_TRUE(is_sum(floats_of(d_weight)[i], each.count, 1e-5, [&](int row) {
      return 2 * logits[row * stride + i / width] * xs[row * width + i % width];
    }));
  }
}

// Several tiles and rounds of the ring; classes cut into pieces; pieces in the rows that do not
// count; rows cut; no row that counts.
INSTANTIATE_TEST_SUITE_P(Cases, Products,
                         ::testing::Values(Case{DType::kBFloat16, 9, 5, 261, 328, 1, false},
                                           Case{DType::kFloat16, 3, 3, 650, 8, 3, true},
                                           Case{DType::kFloat16, 768, 70, 650, 8, 3, false},
                                           Case{DType::kBFloat16, 700, 650, 3, 8, 2, true},
                                           Case{DType::kFloat16, 4, 0, 3, 8, 2, false}));

TEST(Shares, CoverEachStepOfEachTileOnce) {
  for (const int rows : {0, 1, 17, 40, 133}) {
    for (const int columns : {1, 3, 35}) {
      for (const int steps : {0, 1, 7, 100}) {
        const Tiling tiling{{rows}, columns, {steps}, 1, 1, 1, 66, 2};
        const Shares shares(tiling);
        std::vector<int> visits(static_cast<size_t>(rows) * columns * steps);
        for (int index = 0; index < shares.tasks(); ++index) {
          const Task task = shares.task(index);
          ASSERT_LT(task.piece, tiling.most_pieces());
          for (int step = task.first_step; step < task.end_step; ++step) {
            ++visits.at((task.first_row * columns + task.first_column) * steps + step);
          }
        }
        EXPECT_EQ(std::ranges::count(visits, 1), std::ssize(visits));
      }
    }
  }
}

}  // namespace
}  // namespace fusegrad::cross_entropy
