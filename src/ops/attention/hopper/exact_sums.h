// Sums of floats that atomics can add to in any order, since they round nothing.
//
// A sum is a row of 64-bit integers, one for each nine binades. A float is added to the one for its
// exponent, which leaves room for 2^30 terms. Further integers count infinities and NaN.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/cuda/simt.h"
#include "ops/attention/hopper/plan.h"

namespace fusegrad::attention::hopper {

// The zeroed sums for a table's entries.
struct ExactSums {
  static constexpr int kDigits = 32;
  // Blocks add to them in turn, which shortens the queue at a popular entry.
  static constexpr int kCopies = kWordsPerExactSum / kDigits;

  int64_t* digits = nullptr;
  int entries = 0;
  int heads = 1;

  [[nodiscard]] FUSEGRAD_INLINE int count() const { return entries * heads; }
  [[nodiscard]] FUSEGRAD_INLINE int64_t words() const {
    return int64_t{count()} * kDigits * kCopies;
  }

  // The entry need not exist if the term is zero.
  FUSEGRAD_DEVICE void add(int entry, int head, float term) const {
    const auto bits = bit_cast<uint32_t>(term);
    const uint32_t field = bits >> 23 & 0xFF;
    const uint32_t exponent = greater(field, 1U);
    uint32_t digit = exponent / kBinades;
    const auto size = static_cast<int32_t>((bits & 0x7FFFFFFF) - ((exponent - 1) << 23));
    const int64_t value = int64_t{term < 0 ? -size : size} * (1 << (exponent - digit * kBinades));
    if (field == 0xFF) digit = kInfinity + ((bits & 0x7FFFFF) != 0 ? 2 : bits >> 31);
    const int element = (heads > 1 ? head : 0) * entries + entry;
    if (term != 0) cuda::add_atomically(at(cuda::block_index() % kCopies, digit, element), value);
  }

  // A whole warp calls it, with a lane for each digit.
  [[nodiscard]] FUSEGRAD_DEVICE double total(int entry, int head) const {
    const int digit = cuda::thread_x() % kWarpSize;
    int64_t sum = 0;
    FUSEGRAD_UNROLL
    for (int copy = 0; copy < kCopies; ++copy) sum += *at(copy, digit, head * entries + entry);
    auto unit = bit_cast<double>(int64_t{1023 - 150 + digit * kBinades} << 52);
    if (digit >= kInfinity && sum != 0) unit = digit == kInfinity + 2 ? NAN : INFINITY;
    double value = unit * static_cast<double>(sum);
    FUSEGRAD_UNROLL
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) value += cuda::shuffle_xor(value, lanes);
    return value;
  }

 private:
  static constexpr int kBinades = 9;
  // The digits from this on count plus infinity, minus infinity and NaN.
  static constexpr int kInfinity = 29;

  [[nodiscard]] FUSEGRAD_DEVICE int64_t* at(uint32_t copy, uint32_t digit, int element) const {
    return digits + ((copy * kDigits + digit) * count() + element);
  }
};

}  // namespace fusegrad::attention::hopper
