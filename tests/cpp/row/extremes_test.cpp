// Rows whose sums overflow, or whose values are all alike, among ordinary ones.
#include <cmath>

#include "core/check.h"
#include "fusegrad/layer_norm.h"
#include "fusegrad/var_mean.h"
#include "ops/helpers.h"
#include "support.h"

namespace fusegrad::testing {
namespace {

// Each row is random values times its factor, plus its shift.
struct Row {
  double factor;
  double shift;
};

constexpr Row kRows[]{{1, 0},    {0x1p62, 0}, {0, 0x1.1p120},     {0x1p125, 0},
                      {0, 1e20}, {1, 0},      {0x1p110, -0x1p115}};

Owned extreme_rows(DType dtype, int64_t width) {
  Owned rows = Owned::random({dtype, {std::ssize(kRows), width}});
  const Values noise = rows.values();
  for (int64_t i = 0; i < std::ssize(noise); ++i) {
    const auto [factor, shift] = kRows[i / width];
    store_as(dtype, rows.view().mutable_data(), i, noise[i] * factor + shift);
  }
  // So that only one tile of a row has large values.
  store_as(dtype, rows.view().mutable_data(), width - 1, 0x1p66);
  return rows;
}

TensorView row_of(const TensorView& matrix, int64_t row) {
  return {static_cast<const char*>(matrix.data) + row * matrix.strides[0] * size_of(matrix.dtype),
          {matrix.dtype, {matrix.sizes[1]}},
          {matrix.strides[1]}};
}

class ExtremeRows : public BackendTest {
 protected:
  void expect_right(DType dtype, int64_t width) {
    const Owned input = extreme_rows(dtype, width);
    const Owned d_out = Owned::random(input.view());
    const Owned y(input.view());
    const Owned d_input(input.view());
    for (const NormKind kind : {NormKind::kLayer, NormKind::kRms}) {
      const LayerNorm op{.input = input.view(), .normalized_shape = {width}, .kind = kind};
      const OwnedStatistics statistics(infer(op).statistics);
      forward(context_, op, {y.view(), statistics.outputs()});
      backward(context_, op, d_out.view(), statistics.inputs(), {d_input.view()});
      for (int64_t row = 0; row < std::ssize(kRows); ++row) {
        SCOPED_TRACE(text(dtype, " width ", width, " row ", row));
        const ReferenceAffineNorm expected(op, values_of(row_of(input.view(), row)), width,
                                           values_of(row_of(d_out.view(), row)), 0);
        EXPECT_TRUE(is_rounded(row_of(y.view(), row), expected.y));
        // The gradients of the largest rows are subnormal, with few bits to compare.
        if (kRows[row].factor + std::abs(kRows[row].shift) > 0x1p116) continue;
        EXPECT_TRUE(is_rounded(row_of(d_input.view(), row), expected.d_source, 0));
      }
    }
  }

  void expect_moments(const TensorView& input, int64_t dim, const Owned& rows) {
    const VarMean op{.input = input, .dims = {dim}, .correction = 0};
    const Owned var(infer(op).var);
    const Owned mean(infer(op).mean);
    forward(context_, op, {var.view(), mean.view()});
    for (int64_t row = 0; row < std::ssize(kRows); ++row) {
      SCOPED_TRACE(text("row ", row));
      const ReferenceNorm expected(values_of(row_of(rows.view(), row)), rows.view().sizes[1], 0);
      const double actual = var.values()[row];
      if (expected.var[0] > kLargest<float>) {
        EXPECT_TRUE(std::isinf(actual));
      } else {
        EXPECT_NEAR(actual, expected.var[0], 1e-6 * expected.var[0]);
      }
      EXPECT_NEAR(mean.values()[row], expected.mean[0],
                  1e-6 * std::sqrt(expected.var[0]) + 1e-7 * std::abs(expected.mean[0]));
    }
  }
};

TEST_P(ExtremeRows, HaveTheirNormsAndGradients) {
  expect_right(DType::kFloat32, 52);
  expect_right(DType::kBFloat16, 1000);
}

TEST_P(ExtremeRows, HaveTheirMomentsAlongRowsAndDownColumns) {
  constexpr int64_t kWidth = 300;
  const Owned rows = extreme_rows(DType::kFloat32, kWidth);
  expect_moments(rows.view(), 1, rows);
  const Owned columns({DType::kFloat32, {kWidth, std::ssize(kRows)}});
  const Values values = rows.values();
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    store_as(DType::kFloat32, columns.view().mutable_data(),
             i % kWidth * std::ssize(kRows) + i / kWidth, values[i]);
  }
  expect_moments(columns.view(), 0, rows);
}

FUSEGRAD_RUN_ON_ALL_BACKENDS(ExtremeRows);

using RotatedExtremeRows = ExtremeRows;

TEST_P(RotatedExtremeRows, HaveTheirNormsAndGradients) { expect_right(DType::kBFloat16, 1103); }

FUSEGRAD_RUN_ROTATED(RotatedExtremeRows);

}  // namespace
}  // namespace fusegrad::testing
