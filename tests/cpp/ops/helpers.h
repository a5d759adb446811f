// What the operators' tests share.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "fusegrad/norm.h"
#include "reference_norm.h"
#include "support.h"

namespace fusegrad::testing {

inline constexpr int64_t kSeed = 0x123456789ABCDEF;

// Every dtype and access size, in rows that take a few lanes, a warp and a block. The gate's tests
// try the engine at more widths, which are slow on the emulator.
inline const std::vector<TensorSpec> kMatrices{
    {DType::kFloat32, {2, 1}},    {DType::kFloat64, {2, 7}},   {DType::kFloat16, {2, 50}},
    {DType::kBFloat16, {2, 136}}, {DType::kFloat32, {1, 260}}, {DType::kFloat16, {1, 1048}}};

// Each period of the heads; the narrowest row; wrapped packs in two tiles; several packs a lane.
inline const std::vector<TensorSpec> kRaggedMatrices{
    {DType::kBFloat16, {19, 9}},   {DType::kFloat16, {3, 8}},     {DType::kFloat16, {9, 50}},
    {DType::kBFloat16, {5, 100}},  {DType::kBFloat16, {17, 129}}, {DType::kFloat16, {9, 1103}},
    {DType::kBFloat16, {41, 135}}, {DType::kFloat16, {10, 131}}};

// Random float32 values with a mean of 100,000 and a variance of 1.
Owned far_from_zero(const Dims& sizes);

// The message of the std::invalid_argument that `call` throws, or "accepted".
std::string refusal_of(const std::function<void()>& call);

template <class Op>
std::string refusal_to_infer(const Op& op) {
  return refusal_of([&] { infer(op); });
}

// Reads `in`, writes `out`, and returns the values of any other output that should be compared.
using ReadAndWrite = std::function<Values(const TensorView& in, const OutputView& out)>;

// Lays `out` over `in` exactly, shifted each way and with its rows reversed, and expects the very
// bits that separate memory gives. `out` must be no larger than `in`.
void expect_overlap_changes_nothing(const TensorSpec& in, const TensorSpec& out,
                                    const ReadAndWrite& run);

class OwnedStatistics {
 public:
  explicit OwnedStatistics(const Statistics<TensorSpec>& specs)
      : mean_(specs.mean), var_(specs.var) {}

  [[nodiscard]] Statistics<OutputView> outputs() const { return {mean_.view(), var_.view()}; }
  [[nodiscard]] Statistics<TensorView> inputs() const { return {mean_.view(), var_.view()}; }
  void expect(const ReferenceNorm& norm) const;

 private:
  Owned mean_;
  Owned var_;
};

// A gradient for each parameter that is present, of that parameter's dtype.
class OwnedParameterGradients {
 public:
  OwnedParameterGradients(const OptionalView& weight, const OptionalView& bias);

  [[nodiscard]] ParameterGradients views() const;
  void expect(const Values& d_weight, const Values& d_bias) const;

 private:
  std::optional<Owned> d_weight_;
  std::optional<Owned> d_bias_;
};

}  // namespace fusegrad::testing
