// Tensors that own their memory, and the backends that operator tests run on.
#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <vector>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad::testing {

inline const std::vector<DType> kFloats{DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                        DType::kFloat64};

using Values = std::vector<double>;

// Starts as NaN. Its memory ends with its last element, so AddressSanitizer sees any overrun.
class Owned {
 public:
  // `offset` elements come before the first.
  explicit Owned(const TensorSpec& spec, int offset = 0);
  static Owned random(const TensorSpec& spec, int offset = 0);

  [[nodiscard]] const OutputView& view() const { return view_; }
  [[nodiscard]] Values values() const;

  Owned(const Owned&) = delete;
  Owned(Owned&&) = default;

 private:
  std::vector<unsigned char> bytes_;
  OutputView view_;
};

// In row-major order.
Values values_of(const TensorView& view);

// Within one rounding to its dtype, plus a few of the sums' own at the largest value or `scale`.
::testing::AssertionResult is_rounded(const TensorView& actual, const Values& expected,
                                      double scale = 1);

struct Backend {
  Device device;
  std::string preferences;
  bool reversed = false;

  friend std::ostream& operator<<(std::ostream& out, const Backend& backend) {
    return out << backend.preferences << (backend.reversed ? " reversed" : "");
  }
};

// Every instruction set and plan on the CPU; every storage and kernel variant on the emulator.
std::vector<Backend> all_backends();

// The emulator's plans for rows that are rotated (see row/rotation.h).
std::vector<Backend> rotating_backends();

std::string name_of_backend(const ::testing::TestParamInfo<Backend>& info);

class BackendTest : public ::testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Context context_;
};

}  // namespace fusegrad::testing

#define FUSEGRAD_RUN_ON_ALL_BACKENDS(suite) \
  INSTANTIATE_TEST_SUITE_P(Backends, suite, ::testing::ValuesIn(all_backends()), name_of_backend)
#define FUSEGRAD_RUN_ROTATED(suite)                                                   \
  INSTANTIATE_TEST_SUITE_P(Backends, suite, ::testing::ValuesIn(rotating_backends()), \
                           name_of_backend)
