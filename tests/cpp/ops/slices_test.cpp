#include "fusegrad/slices.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "core/check.h"
#include "core/layout.h"
#include "ops/helpers.h"
#include "ops/slices/pass.h"
#include "support.h"

namespace fusegrad::testing {
namespace {

constexpr int64_t kLargest = INT64_MAX;

// Adds each element of each gradient to its place, in float64.
Values evaluate(const Slices& op, const std::vector<OptionalView>& grads) {
  const Dims& sizes = op.input.sizes;
  const int64_t dim = op.dim < 0 ? op.dim + std::ssize(sizes) : op.dim;
  const int64_t size = sizes[dim];
  const int64_t inner = product(std::span(sizes).subspan(dim + 1));
  Values sums(op.input.numel());
  for (size_t which = 0; which < grads.size(); ++which) {
    const OptionalView& grad = grads[which];
    if (!grad) continue;
    const SliceRange& range = op.ranges[which];
    const int64_t given = range.start.value_or(0);
    const int64_t start = given < 0 ? std::max<int64_t>(given + size, 0) : given;
    const int64_t count = grad->sizes[dim];
    const Values terms = values_of(*grad);
    for (int64_t i = 0; i < std::ssize(terms); ++i) {
      const int64_t along = start + i / inner % count * range.step;
      sums[(i / inner / count * size + along) * inner + i % inner] += terms[i];
    }
  }
  return sums;
}

enum Layout : uint8_t { kContiguous, kOffset, kPadded, kReversed, kFlipped, kRepeated, kLayouts };

// Random values, in memory that ends with the last of them.
class Arranged {
 public:
  Arranged(const TensorSpec& spec, Layout layout)
      : strides_(strides_of(spec.sizes, layout)),
        memory_(Owned::random({spec.dtype, {extent(spec)}}, layout == kOffset ? 1 : 0)) {
    auto* data = static_cast<char*>(memory_.view().mutable_data());
    if (layout == kFlipped && spec.numel() > 0) {
      data += (extent(spec) - 1) * size_of(spec.dtype);
      for (int64_t& stride : strides_) stride = -stride;
    }
    view = {data, spec, strides_};
  }

  [[nodiscard]] Values memory() const { return memory_.values(); }

  OutputView view;

 private:
  static Dims strides_of(Dims sizes, Layout layout) {
    if (layout == kPadded) sizes.back() += 8;
    if (layout == kReversed) std::reverse(sizes.begin(), sizes.end());
    Dims strides = contiguous_strides(sizes);
    if (layout == kReversed) std::reverse(strides.begin(), strides.end());
    if (layout == kRepeated) strides[0] = 0;
    return strides;
  }

  [[nodiscard]] int64_t extent(const TensorSpec& spec) const {
    int64_t last = 0;
    for (size_t dim = 0; dim < strides_.size(); ++dim) {
      last += (spec.sizes[dim] - 1) * std::abs(strides_[dim]);
    }
    return spec.numel() > 0 ? last + 1 : 0;
  }

  Dims strides_;
  Owned memory_;
};

class SliceGradients : public BackendTest {
 protected:
  void expect_matches(const Slices& op, Layout grad_layout = kContiguous,
                      Layout out_layout = kContiguous, size_t absent = SIZE_MAX) {
    SCOPED_TRACE(text(op.input.dtype, ' ', op.input.sizes, " along ", op.dim, " in ",
                      op.ranges.size(), " ranges, layouts ", +grad_layout, ' ', +out_layout));
    std::vector<Arranged> owned;
    std::vector<OptionalView> grads;
    for (const TensorSpec& spec : infer(op)) {
      owned.emplace_back(spec, grad_layout);
      grads.push_back(grads.size() == absent ? OptionalView() : owned.back().view);
    }
    const Arranged out(op.input, out_layout);
    const Values before = out.memory();
    backward(context_, op, grads, out.view);
    EXPECT_TRUE(is_rounded(out.view, evaluate(op, grads)));

    const Arranged on_cpu(op.input, kContiguous);
    backward({}, op, grads, on_cpu.view);
    EXPECT_TRUE(values_of(out.view) == values_of(on_cpu.view));
    if (out_layout != kPadded) return;
    const Values after = out.memory();
    const int64_t width = op.input.sizes.back();
    for (int64_t i = 0; i < std::ssize(after); ++i) {
      ASSERT_TRUE(i % (width + 8) < width || after[i] == before[i]) << "padding " << i;
    }
  }
};

TEST_P(SliceGradients, MatchTheFormulaInEveryKernel) {
  for (const DType dtype : kFloats) {
    for (const int64_t unit : {8, 3}) {
      for (const int64_t count : {1, 4, 31, 32, 70}) {
        for (const int64_t length : {1, 3}) {
          Slices op{{dtype, {2, (2 * count + 2) * unit}}, 1};
          for (int64_t i = count; i-- > 0;)
            op.ranges.push_back({2 * i * unit, (2 * i + length) * unit});
          expect_matches(op);
        }
      }
    }
  }
}

TEST_P(SliceGradients, MatchTheFormulaOnRandomProblems) {
  std::mt19937 generator(1);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(generator() % limit); };
  for (int trial = 0; trial < 400; ++trial) {
    const int64_t unit = below(2) == 0 ? 8 : 1;
    Slices op{{kFloats[below(4)], Dims(1 + below(4))}};
    for (int64_t& size : op.input.sizes) size = 1 + below(4);
    const auto rank = std::ssize(op.input.sizes);
    op.dim = below(rank);
    op.input.sizes[op.dim] = below(12);
    op.input.sizes.back() *= unit;
    const int64_t scale = op.dim == rank - 1 ? unit : 1;
    for (int64_t count = below(5); count > 0; --count) {
      op.ranges.push_back(
          {(below(16) - 10) * scale, (below(20) - 4) * scale, below(2) == 0 ? 1 : 1 + below(10)});
    }
    op.dim -= rank * below(2);
    const auto layout = [&](int choices) { return Layout(below(2) * below(choices)); };
    const Layout grad_layout = layout(kLayouts);
    const Layout out_layout = layout(kRepeated);
    expect_matches(op, grad_layout, out_layout, below(8));
  }
}

TEST_P(SliceGradients, SpanSeveralBlocksAndTiles) {
  expect_matches({{DType::kBFloat16, {40, 1024}}, 1, {{256, 512}}}, kPadded, kPadded);
  expect_matches({{DType::kFloat32, {9001}}, 0, {{1, {}, 2}, {{}, {}, 2}}}, kContiguous, kOffset);
  expect_matches({{DType::kFloat16, {3, 5000}}, 0, {{{}, {}, 2}, {1}}});
  expect_matches({{DType::kFloat64, {2, 700, 7}}, 1, {{5, {}, 600}, {{}, -1, 5}}});
}

TEST_P(SliceGradients, OneSliceMovesBitsUnchanged) {
  for (const int64_t start : {4, 1}) {
    const uint32_t odd[4] = {0x80000000, 0x7FC00123, 0xFF800000, 1};
    const Owned out({DType::kFloat32, {8}});
    backward(context_, Slice{out.view(), 0, {start, start + 4}}, {odd, {DType::kFloat32, {4}}},
             out.view());
    uint32_t expected[8]{};
    std::copy_n(odd, 4, expected + start);
    EXPECT_EQ(std::memcmp(out.view().data, expected, sizeof(expected)), 0);
  }
}

TEST_P(SliceGradients, ExtremeBoundsDoNotOverflow) {
  const float one = 1;
  const Owned out({DType::kFloat32, {7}});
  const auto filled = [&](const SliceRange& range) {
    const Slice op{out.view(), 0, range};
    backward(context_, op, {&one, infer(op), {0}}, out.view());
    return out.values();
  };
  EXPECT_EQ(filled({1, kLargest, 2}), (Values{0, 1, 0, 1, 0, 1, 0}));
  EXPECT_EQ(filled({INT64_MIN, kLargest, kLargest}), (Values{1, 0, 0, 0, 0, 0, 0}));
  EXPECT_EQ(filled({kLargest, INT64_MIN}), Values(7));
}

TEST_P(SliceGradients, TheResultMayOverlapTheGradient) {
  const TensorSpec spec{DType::kFloat32, {4, 16}};
  expect_overlap_changes_nothing(spec, spec, [&](const TensorView& in, const OutputView& out) {
    backward(context_, Slice{spec, 1, {4}}, {in.data, {spec.dtype, {4, 12}}, in.strides}, out);
    return Values();
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, SliceGradients,
                         ::testing::Values(Backend{Device::kCpu, "isa=baseline"},
                                           Backend{Device::kCuda, ""}),
                         name_of_backend);

TEST(SlicesOnTheGpu, AResultTooLargeForOneLaunchIsCutAlongAnyAxis) {
  const Slices op{{DType::kFloat32, {3, 10, 8}}, 1, {{1, 10, 3}, {4, 9, 1}}};
  const Owned first = Owned::random(infer(op)[0]);
  const Owned second = Owned::random(infer(op)[1]);
  const auto bytes = [](const Owned& tensor) {
    return static_cast<char*>(tensor.view().mutable_data());
  };
  for (const int64_t limit : {3, 4, 16, 24, 160}) {
    const Owned out(op.input);
    const std::vector<slices::Part> parts{{1, 3, 3, bytes(first), {96, 32, 4}},
                                          {4, 1, 5, bytes(second), {160, 32, 4}}};
    slices::gpu::run({Device::kCuda},
                     {op.input.dtype, bytes(out), {3, 10, 8}, {320, 32, 4}, parts, false}, limit);
    EXPECT_TRUE(is_rounded(out.view(), evaluate(op, {first.view(), second.view()}))) << limit;
  }
}

TEST(SlicesSpec, InfersEachSlice) {
  const Slices op{{DType::kFloat16, {2, 10}}, -1, {{}, {-3}, {1, -1, 3}, {7, 2}, {-99, 99, 4}}};
  Dims counts;
  for (const TensorSpec& spec : infer(op)) counts.push_back(spec.sizes[1]);
  EXPECT_EQ(counts, (Dims{10, 3, 3, 0, 3}));
  EXPECT_EQ(infer(Slice{op.input, 0, {1}}), (TensorSpec{DType::kFloat16, {1, 10}}));
}

TEST(SlicesSpec, RefusesBadArguments) {
  const TensorSpec spec{DType::kFloat32, {2, 4}};
  EXPECT_EQ(refusal_to_infer(Slice{spec, 2}), "slice_backward: dim must be in [-2, 1], but is 2");
  EXPECT_EQ(refusal_to_infer(Slices{spec, 0, {{0, 1, 0}}}),
            "slices: step must be positive, but is 0");
  EXPECT_EQ(refusal_to_infer(Slice{{spec.dtype, {kLargest, 2}}}),
            "slice_backward: input_sizes must describe fewer than 2^63 bytes, but is "
            "[9223372036854775807, 2]");
  const Owned tensor(spec);
  const OutputView& view = tensor.view();
  EXPECT_EQ(refusal_of([&] {
              backward({}, Slices{spec, 1, {{}, {1}}}, {{}, view}, view);
            }),
            "slices: grad 1 must have shape [2, 3], but has [2, 4]");
  EXPECT_EQ(refusal_of([&] {
              backward({}, Slices{spec, 1, {{}, {1}}}, {view}, view);
            }),
            "slices: grads must have one entry for each of 2 ranges, but has 1");
  EXPECT_EQ(refusal_of([&] {
              backward({}, Slice{spec}, view, {view.mutable_data(), spec, {2, 1}});
            }),
            "slice_backward: out must not overlap itself, but has shape [2, 4] and strides [2, 1]");
}

}  // namespace
}  // namespace fusegrad::testing
