#include "core/long_divisor.h"

#include <gtest/gtest.h>

namespace fusegrad {
namespace {

TEST(LongDivisor, IsExactOnBothSidesOf31Bits) {
  constexpr int64_t kEdge = int64_t{1} << 31;
  for (const int64_t divisor : {int64_t{1}, int64_t{7}, int64_t{1792}, kEdge - 1, 3 * kEdge}) {
    for (const int64_t end : {int64_t{9}, kEdge - 1, kEdge, kEdge + 1, 5 * kEdge}) {
      for (const int64_t dividend : {int64_t{0}, end / 3, end - 2, end - 1}) {
        const auto [quotient, remainder] = LongDivisor(divisor, end).split(dividend);
        EXPECT_EQ(quotient, dividend / divisor);
        EXPECT_EQ(remainder, dividend % divisor);
      }
    }
  }
}

}  // namespace
}  // namespace fusegrad
