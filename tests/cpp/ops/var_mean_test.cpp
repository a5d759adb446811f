#include "fusegrad/var_mean.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/check.h"
#include "ops/helpers.h"
#include "reference_norm.h"
#include "support.h"

namespace fusegrad::testing {
namespace {

// For each result, the row-major positions of the elements that it reduces.
std::vector<std::vector<int64_t>> members_of_results(const VarMean& op, int64_t results) {
  const Dims& sizes = op.input.sizes;
  const auto rank = std::ssize(sizes);
  const auto is_kept = [&](int64_t dim) {
    return !op.dims.empty() && std::none_of(op.dims.begin(), op.dims.end(), [&](int64_t each) {
      return each == dim || each == dim - rank;
    });
  };
  std::vector<std::vector<int64_t>> members(results);
  for (int64_t i = 0, numel = op.input.numel(); i < numel; ++i) {
    int64_t result = 0;
    int64_t step = numel;
    for (int64_t dim = 0; dim < rank; ++dim) {
      step /= sizes[dim];
      if (is_kept(dim)) result = result * sizes[dim] + i / step % sizes[dim];
    }
    members[result].push_back(i);
  }
  return members;
}

struct Expected {
  Values var, mean, d_input;
};

Expected evaluate(const VarMean& op, const Values& d_var, const Values& d_mean) {
  const Values input = values_of(op.input);
  Expected result{.d_input = Values(input.size())};
  for (const auto& members : members_of_results(op, std::ssize(d_var))) {
    Values terms;
    for (const int64_t i : members) terms.push_back(input[i]);
    const ReferenceNorm norm(terms, std::ssize(terms), 0);
    const auto count = static_cast<double>(terms.size());
    const double divisor = count - op.correction;
    const size_t at = result.var.size();
    for (const int64_t i : members) {
      result.d_input[i] = d_var[at] * 2 * (input[i] - norm.mean[0]) / divisor + d_mean[at] / count;
    }
    result.var.push_back(norm.var[0] * count / divisor);
    result.mean.push_back(norm.mean[0]);
  }
  return result;
}

class VarianceAndMean : public BackendTest {
 protected:
  void expect_matches(const VarMean& op, bool with_d_var = true, bool with_d_mean = true) {
    SCOPED_TRACE(text(op.input.dtype, ' ', op.input.sizes, " strides ", op.input.strides, " over ",
                      op.dims));
    const TensorSpec spec = infer(op).var;
    const Owned d_var = Owned::random(spec);
    const Owned d_mean = Owned::random(spec);
    const Values zeros(spec.numel());
    const Expected expected =
        evaluate(op, with_d_var ? d_var.values() : zeros, with_d_mean ? d_mean.values() : zeros);

    const Owned var(spec);
    const Owned mean(spec);
    forward(context_, op, {var.view(), mean.view()});
    EXPECT_TRUE(is_rounded(var.view(), expected.var));
    EXPECT_TRUE(is_rounded(mean.view(), expected.mean));

    const Owned d_input(op.input);
    backward(context_, op, with_d_var ? d_var.view() : OptionalView(),
             with_d_mean ? d_mean.view() : OptionalView(), d_input.view());
    // The gradient shrinks with the count, and the tolerance must too, down to float16's last bit.
    const double scale = op.input.dtype == DType::kFloat16 ? 0x1p-5 : 0;
    EXPECT_TRUE(is_rounded(d_input.view(), expected.d_input, scale));
  }
};

TEST_P(VarianceAndMean, MatchesTheFormulaAtEveryWidth) {
  for (const TensorSpec& spec : kMatrices) {
    expect_matches({Owned::random(spec).view(), {-1}, 0.5});
  }
}

TEST_P(VarianceAndMean, MatchesTheFormulaOverSeveralDimensions) {
  expect_matches({Owned::random({DType::kFloat16, {2, 5, 3}}).view()});
  expect_matches({Owned::random({DType::kFloat32, {2, 2, 24}}).view(), {2, 0}, 0, true});
}

TEST_P(VarianceAndMean, EitherGradientMayBeAbsent) {
  const Owned input = Owned::random({DType::kFloat32, {2, 20}});
  expect_matches({input.view(), {1}}, true, false);
  expect_matches({input.view(), {0}}, false, true);
  expect_matches({input.view(), {1}}, false, false);
}

TEST_P(VarianceAndMean, TakesAnyLayout) {
  const TensorSpec spec{DType::kFloat32, {2, 16}};
  const Owned whole = Owned::random({spec.dtype, {2, 64}});
  const auto* data = static_cast<const float*>(whole.view().data);
  expect_matches({{data + 1, spec, {64, 1}}, {1}});
  expect_matches({{data, spec, {1, 2}}, {1}});
  expect_matches({{data + 64, spec, {-64, 2}}, {0}});
}

TEST_P(VarianceAndMean, IsAsAccurateFarFromZero) {
  expect_matches({far_from_zero({1, 520}).view(), {1}});
}

TEST_P(VarianceAndMean, TooFewValuesGiveNanOrInfinity) {
  const float values[] = {1, 3};
  const Owned var({DType::kFloat32, {1}});
  const Owned mean(var.view());
  const auto var_and_mean = [&](int64_t count, double correction) {
    forward(context_, {{values, {DType::kFloat32, {1, count}}}, {1}, correction},
            {var.view(), mean.view()});
    const auto name = [](double value) { return std::isnan(value) ? "nan" : text(value); };
    return name(var.values()[0]) + ' ' + name(mean.values()[0]);
  };
  EXPECT_EQ(var_and_mean(2, 3), "inf 2");
  EXPECT_EQ(var_and_mean(1, 1), "nan 1");
  EXPECT_EQ(var_and_mean(1, 0), "0 1");
  EXPECT_EQ(var_and_mean(0, 0), "nan nan");
}

TEST_P(VarianceAndMean, OutputsMayOverlapTheInput) {
  const TensorSpec spec{DType::kFloat32, {2, 16}};
  const Owned other = Owned::random({spec.dtype, {2}});
  expect_overlap_changes_nothing(spec, spec, [&](const TensorView& in, const OutputView& d_in) {
    backward(context_, VarMean{in, {1}}, other.view(), other.view(), d_in);
    return Values();
  });
  const Owned mean({spec.dtype, {16}});
  expect_overlap_changes_nothing(spec, mean.view(),
                                 [&](const TensorView& in, const OutputView& var) {
                                   forward(context_, VarMean{in, {0}}, {var, mean.view()});
                                   return mean.values();
                                 });
}

FUSEGRAD_RUN_ON_ALL_BACKENDS(VarianceAndMean);

using RotatedVariance = VarianceAndMean;

TEST_P(RotatedVariance, MatchesTheFormulaAtEveryHead) {
  for (const TensorSpec& spec : kRaggedMatrices) expect_matches({Owned::random(spec).view(), {1}});
}

FUSEGRAD_RUN_ROTATED(RotatedVariance);

// The column passes take no plan and no instruction set, so three backends cover them.
class VarianceDownColumns : public VarianceAndMean {};

TEST_P(VarianceDownColumns, MatchesTheFormula) {
  // The first dimension; a middle one; both sides of a kept one; too tangled to read in place.
  const std::pair<Dims, Dims> cases[] = {
      {{37, 10}, {0}}, {{3, 9, 4}, {1}}, {{5, 3, 4}, {0, -1}}, {{2, 3, 2, 3, 2}, {0, 2, 4}}};
  for (const DType dtype : kFloats) {
    for (const auto& [sizes, dims] : cases) {
      expect_matches({Owned::random({dtype, sizes}).view(), dims, 1, dtype == DType::kFloat32});
    }
  }
}

TEST_P(VarianceDownColumns, MergesSlicesAccuratelyFarFromZero) {
  expect_matches({far_from_zero({4200, 8}).view(), {0}});
}

INSTANTIATE_TEST_SUITE_P(Backends, VarianceDownColumns,
                         ::testing::Values(Backend{Device::kCpu, "isa=baseline"},
                                           Backend{Device::kCuda, ""},
                                           Backend{Device::kCuda, "", true}),
                         name_of_backend);

TEST(VarMeanSpec, InfersEveryOutput) {
  const TensorView input(nullptr, {DType::kBFloat16, {2, 5, 3}});
  const auto specs = infer(VarMean{input, {-1, 0}});
  EXPECT_EQ(specs.var, (TensorSpec{DType::kBFloat16, {5}}));
  EXPECT_EQ(specs.mean, specs.var);
  EXPECT_EQ(infer(VarMean{input, {1}, 1, true}).var.sizes, (Dims{2, 1, 3}));
  EXPECT_EQ(infer(VarMean{input}).var.sizes, Dims{});
  EXPECT_EQ(infer(VarMean{{nullptr, {DType::kFloat32, {}}}, {-1}}).var.sizes, Dims{});
}

TEST(VarMeanSpec, NamesTheBadArgument) {
  const TensorView input(nullptr, {DType::kFloat32, {2, 8}});
  EXPECT_EQ(refusal_to_infer(VarMean{{nullptr, {DType::kInt64, {8}}}}),
            "var_mean: input must be float16, bfloat16, float32 or float64, but is int64");
  EXPECT_EQ(refusal_to_infer(VarMean{input, {2}}), "var_mean: dim must be in [-2, 1], but is 2");
  EXPECT_EQ(refusal_to_infer(VarMean{input, {1, -1}}),
            "var_mean: dim must name each dimension once, but is [1, -1]");
}

TEST(VarMeanSpec, RefusesBadOutputsBeforeWriting) {
  const Owned input = Owned::random({DType::kFloat32, {2, 8}});
  const VarMean op{input.view(), {1}, 1, true};
  const Owned var(infer(op).var);
  const Owned out(input.view());
  void* data = out.view().mutable_data();
  const auto refusal = [&](const OutputView& mean) {
    return refusal_of([&] { forward({}, op, {var.view(), mean}); });
  };
  EXPECT_EQ(refusal(out.view()), "var_mean: mean must have shape [2, 1], but has [2, 8]");
  EXPECT_EQ(refusal(var.view()), "var_mean: mean and var must not be the same memory");
  EXPECT_EQ(refusal({data, var.view(), {0, 1}}),
            "var_mean: mean must not overlap itself, but has shape [2, 1] and strides [0, 1]");
  EXPECT_EQ(refusal_of([&] {
              backward({}, op, {}, {}, {data, out.view(), {4, 1}});
            }),
            "var_mean: d_input must not overlap itself, but has shape [2, 8] and strides [4, 1]");
  EXPECT_TRUE(std::isnan(var.values()[0]) && std::isnan(out.values()[0]));
}

}  // namespace
}  // namespace fusegrad::testing
