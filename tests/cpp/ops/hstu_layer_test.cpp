// The Python tests hold the CPU's float64 results to the formula. These hold the rest to those.
#include "fusegrad/hstu_layer.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "ops/helpers.h"
#include "ops/plain_gemm.h"

namespace fusegrad::testing {
namespace {

using Style = HstuLayer::Style;

const Dims kOffsets{1, 4, 4, 9};
constexpr int64_t kRows = 11;

struct Case {
  DType stream;
  DType inner;
  DType parameters;
  int64_t width;
  int64_t size;
  Style style;
  bool recompute;
};

class Step {
 public:
  // With `exact`, the same values in float64.
  Step(const Case& given, bool exact) : exact_(exact) {
    const int64_t values = 2 * given.size;
    const auto parameter = [&](const Dims& sizes) { return input(given.parameters, sizes); };
    op_ = {.x = rows(given.stream, given.width),
           .in_weight = parameter({given.width, 4 * values}),
           .out_weight = parameter({3 * values, given.width}),
           .in_bias = parameter({4 * values}),
           .out_bias = parameter({given.width}),
           .in_norm_weight = parameter({given.width}),
           .out_norm_bias = parameter({values}),
           .attention = {.offsets = TensorView(kOffsets.data(), {DType::kInt64, {4}}),
                         .max_length = 5},
           .heads = 2,
           .head_size = given.size,
           .style = given.style,
           .concat = true,
           .eps = 0.1,
           .dropout_ratio = 0.25,
           .recompute = given.recompute,
           .inner_dtype = exact ? DType::kFloat64 : given.inner};
    d_out_ = rows(given.stream, given.width);
  }

  // The result, then the gradients.
  std::vector<Values> run(const Context& context) {
    const auto specs = infer(op_);
    const HstuLayer::Outputs<OutputView> outputs{
        output(specs.out),
        {output(specs.saved.attended), output(specs.saved.projected),
         output(specs.saved.activated)}};
    forward(context, plain_gemm, op_, {kSeed}, outputs);
    const size_t first_gradient = owned_.size();
    const auto& [attended, projected, activated] = outputs.saved;
    backward(context, plain_gemm, op_, {kSeed}, d_out_, {attended, projected, activated},
             {.d_x = output(op_.x),
              .d_in_weight = output(op_.in_weight),
              .d_out_weight = output(op_.out_weight),
              .d_in_bias = output(op_.in_bias.value()),
              .d_out_bias = output(op_.out_bias.value()),
              .d_in_norm_weight = output(op_.in_norm_weight.value()),
              .d_out_norm_bias = output(op_.out_norm_bias.value())});
    std::vector<Values> results{values_of(outputs.out)};
    for (size_t i = first_gradient; i < owned_.size(); ++i) results.push_back(owned_[i].values());
    return results;
  }

 private:
  OutputView output(const TensorSpec& spec) { return owned_.emplace_back(spec).view(); }

  // Multiples of 1/64, which every dtype holds.
  OutputView input(DType dtype, const Dims& sizes) {
    OutputView view = output({exact_ ? DType::kFloat64 : dtype, sizes});
    for (int64_t i = 0; i < view.numel(); ++i) {
      store_as(view.dtype, view.mutable_data(), i, std::round(32 * std::sin(++count_ * 2.4)) / 64);
    }
    return view;
  }

  // With NaN in those of no sequence.
  OutputView rows(DType dtype, int64_t width) {
    OutputView view = input(dtype, {kRows, width});
    for (int64_t i = 0; i < view.numel(); ++i) {
      if (i / width < kOffsets[0] || i / width >= kOffsets.back()) {
        store_as(view.dtype, view.mutable_data(), i, NAN);
      }
    }
    return view;
  }

  bool exact_;
  int count_ = 0;
  std::deque<Owned> owned_;
  HstuLayer op_;
  TensorView d_out_;
};

using LayerTest = BackendTest;

TEST_P(LayerTest, MatchesFloat64AtEveryAccessSizeAndMixOfDtypes) {
  using enum DType;
  for (const Case& each : {Case{kFloat32, kFloat32, kFloat32, 7, 3, Style::kResearch, false},
                           Case{kFloat64, kFloat64, kFloat64, 6, 2, Style::kProduction, false},
                           Case{kFloat16, kFloat16, kFloat32, 10, 5, Style::kProduction, true},
                           Case{kFloat32, kFloat16, kFloat32, 16, 8, Style::kResearch, true},
                           Case{kFloat32, kFloat16, kFloat16, 8, 4, Style::kProduction, false}}) {
    const auto actual = Step(each, false).run(context_);
    const auto expected = Step(each, true).run({});
    const double precision = each.inner == kFloat16 ? 0x1p-8 : 0x1p-18;
    for (size_t result = 0; result < expected.size(); ++result) {
      const auto [least, most] = std::ranges::minmax(expected[result]);
      ASSERT_LT(least, most);
      for (size_t i = 0; i < expected[result].size(); ++i) {
        ASSERT_NEAR(actual[result][i], expected[result][i], precision * (most - least))
            << "width " << each.width << ", result " << result << ", element " << i;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, LayerTest,
                         ::testing::Values(Backend{Device::kCpu, "isa=baseline"},
                                           Backend{Device::kCuda, ""}),
                         name_of_backend);

}  // namespace
}  // namespace fusegrad::testing
