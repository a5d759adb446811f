#include "ops/helpers.h"

#include <cstring>
#include <stdexcept>

#include "core/check.h"

namespace fusegrad::testing {

Owned far_from_zero(const Dims& sizes) {
  Owned tensor = Owned::random({DType::kFloat32, sizes});
  auto* values = static_cast<float*>(tensor.view().mutable_data());
  for (int64_t i = 0; i < tensor.view().numel(); ++i) values[i] += 1e5F;
  return tensor;
}

std::string refusal_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "accepted";
}

void expect_overlap_changes_nothing(const TensorSpec& in, const TensorSpec& out,
                                    const ReadAndWrite& run) {
  // A shift that keeps the alignment keeps the plan too, and so the order of the sums.
  constexpr int64_t kShift = 8;
  const Owned input = Owned::random(in);
  const Owned apart(out);
  const Values others = run(input.view(), apart.view());

  const Dims& strides = apart.view().strides;
  Dims reversed = strides;
  reversed[0] = -strides[0];
  const std::pair<int64_t, Dims> placements[] = {{0, strides},
                                                 {kShift, strides},
                                                 {-kShift, strides},
                                                 {(out.sizes[0] - 1) * strides[0], reversed}};
  for (const auto& [offset, layout] : placements) {
    SCOPED_TRACE(text("offset ", offset, " strides ", layout));
    const Owned memory({in.dtype, {in.numel() + 2 * kShift}});
    char* first = static_cast<char*>(memory.view().mutable_data()) + kShift * size_of(in.dtype);
    std::memcpy(first, input.view().data, in.numel() * size_of(in.dtype));
    const OutputView over(first + offset * size_of(in.dtype), out, layout);
    EXPECT_EQ(run({first, in}, over), others);
    EXPECT_EQ(values_of(over), apart.values());
  }
}

void OwnedStatistics::expect(const ReferenceNorm& norm) const {
  EXPECT_TRUE(is_rounded(mean_.view(), norm.centered ? norm.mean : Values()));
  EXPECT_TRUE(is_rounded(var_.view(), norm.var));
}

OwnedParameterGradients::OwnedParameterGradients(const OptionalView& weight,
                                                 const OptionalView& bias) {
  if (weight) d_weight_.emplace(*weight);
  if (bias) d_bias_.emplace(*bias);
}

ParameterGradients OwnedParameterGradients::views() const {
  ParameterGradients views;
  if (d_weight_) views.d_weight = d_weight_->view();
  if (d_bias_) views.d_bias = d_bias_->view();
  return views;
}

void OwnedParameterGradients::expect(const Values& d_weight, const Values& d_bias) const {
  if (d_weight_) {
    EXPECT_TRUE(is_rounded(d_weight_->view(), d_weight, 8));
  }
  if (d_bias_) {
    EXPECT_TRUE(is_rounded(d_bias_->view(), d_bias, 8));
  }
}

}  // namespace fusegrad::testing
