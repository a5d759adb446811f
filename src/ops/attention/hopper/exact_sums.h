// Sums of floats that atomics can add to in any order, since they round nothing.
//
// A sum is a row of 64-bit integers, one for each nine binades. A float is added to the one for its
// exponent, which leaves room for 2^30 terms. Further integers count infinities and NaN.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/cuda/simt.h"

namespace fusegrad::attention::hopper {

// The zeroed sums for a table's entries.
struct ExactSums {
  static constexpr int kDigits = 32;
  // Blocks add to them in turn, which shortens the queue at a popular entry.
  static constexpr int kCopies = 2;

  int64_t* digits = nullptr;
  int entries = 0;
  int heads = 1;

  [[nodiscard]] FUSEGRAD_INLINE int64_t count() const { return int64_t{entries} * heads; }
  [[nodiscard]] FUSEGRAD_INLINE int64_t words() const { return count() * kDigits * kCopies; }

  // The entry need not exist if the term is zero.
  FUSEGRAD_DEVICE void add(int entry, int head, float term) const {
    if (term == 0) return;
    const auto bits = bit_cast<uint32_t>(term);
    const auto field = static_cast<int>(bits >> 23 & 0xFF);
    const int exponent = greater(field, 1);
    int digit = exponent / kBinades;
    int64_t value = static_cast<int64_t>((bits & 0x7FFFFF) | (field > 0 ? 0x800000 : 0))
                    << (exponent - digit * kBinades);
    if (field == 0xFF) digit = term > 0 ? kInfinity : term < 0 ? kInfinity + 1 : kInfinity + 2;
    if (term < 0) value = -value;
    const auto copy = static_cast<int>(cuda::block_index() % kCopies);
    cuda::add_atomically(at(copy, digit, heads > 1 ? head : 0) + entry, value);
  }

  [[nodiscard]] FUSEGRAD_DEVICE double total(int entry, int head) const {
    double total = 0;
    FUSEGRAD_UNROLL
    for (int digit = kDigits - 1; digit >= 0; --digit) {
      int64_t sum = 0;
      FUSEGRAD_UNROLL
      for (int copy = 0; copy < kCopies; ++copy) sum += at(copy, digit, head)[entry];
      auto value = static_cast<double>(sum);
      if (digit >= kInfinity && sum != 0) value *= digit == kInfinity + 2 ? NAN : INFINITY;
      total = total * (1 << kBinades) + value;
    }
    return total * 0x1p-150;
  }

 private:
  static constexpr int kBinades = 9;
  // The digits from this on count plus infinity, minus infinity and NaN.
  static constexpr int kInfinity = 29;

  [[nodiscard]] FUSEGRAD_DEVICE int64_t* at(int copy, int digit, int head) const {
    return digits + (int64_t{copy * kDigits + digit} * heads + head) * entries;
  }
};

}  // namespace fusegrad::attention::hopper
