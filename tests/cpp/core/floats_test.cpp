#include "core/floats.h"

#include <gtest/gtest.h>

#include <cmath>

namespace fusegrad {
namespace {

// Checks every value, and the floats around the midpoint above it.
template <class T>
void expect_rounds_to_nearest_even(uint16_t infinity) {
  for (uint16_t bits = 0; bits < infinity; ++bits) {
    const auto next = static_cast<uint16_t>(bits + 1);
    const float value = widen(T{bits});
    const float gap = next < infinity ? widen(T{next}) - value
                                      : value - widen(T{static_cast<uint16_t>(bits - 1)});
    const float midpoint = value + gap / 2;
    ASSERT_EQ(narrow<T>(value).bits, bits);
    ASSERT_EQ(narrow<T>(-value).bits, bits | 0x8000);
    ASSERT_EQ(narrow<T>(std::nextafter(midpoint, 0.0F)).bits, bits);
    ASSERT_EQ(narrow<T>(midpoint).bits, bits % 2 == 0 ? bits : next);
    ASSERT_EQ(narrow<T>(std::nextafter(midpoint, INFINITY)).bits, next);
  }
  EXPECT_EQ(widen(T{infinity}), INFINITY);
  EXPECT_EQ(narrow<T>(INFINITY).bits, infinity);
  EXPECT_TRUE(std::isnan(widen(narrow<T>(bit_cast<float>(0xFFFFFFFFU)))));
  EXPECT_TRUE(std::isnan(widen(narrow<T>(bit_cast<float>(0x7F800001U)))));
}

TEST(Floats, Float16) {
  EXPECT_EQ(widen(Float16{0x3C00}), 1);
  EXPECT_EQ(widen(Float16{0x0001}), 0x1p-24F);
  EXPECT_EQ(widen(Float16{0xFBFF}), -65504);
  expect_rounds_to_nearest_even<Float16>(0x7C00);
}

TEST(Floats, BFloat16) {
  EXPECT_EQ(widen(BFloat16{0x3FC0}), 1.5);
  expect_rounds_to_nearest_even<BFloat16>(0x7F80);
}

}  // namespace
}  // namespace fusegrad
