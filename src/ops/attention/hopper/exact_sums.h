// Sums of floats that atomics can add to in any order, since they round nothing.
//
// A sum is a row of 64-bit integers, one for each nine binades. A float is added to the one for its
// exponent, which leaves room for 2^30 terms. Further integers count infinities and NaN.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/cuda/simt.h"

namespace fusegrad::attention::hopper {

// The zeroed sums for a table's entries. Blocks spread over copies, or they would queue.
struct ExactSums {
  static constexpr int kDigits = kWarpSize;

  int64_t* digits = nullptr;
  int entries = 0;
  int heads = 1;
  // A power of two.
  int copies = 1;

  [[nodiscard]] FUSEGRAD_INLINE int64_t count() const { return int64_t{entries} * heads; }
  [[nodiscard]] FUSEGRAD_INLINE int64_t words() const { return count() * kDigits * copies; }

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
    const auto copy = static_cast<int>(cuda::block_index() & (copies - 1));
    cuda::add_atomically(at(copy, digit, heads > 1 ? head : 0) + entry, value);
  }

  // A whole warp calls it.
  [[nodiscard]] FUSEGRAD_DEVICE double total(int entry, int head) const {
    const int digit = cuda::thread_x() % kWarpSize;
    int64_t sum = 0;
    FUSEGRAD_UNROLL_BY(8)
    for (int copy = 0; copy < copies; ++copy) sum += at(copy, digit, head)[entry];
    double value = std::ldexp(static_cast<double>(sum), digit * kBinades - 150);
    if (digit >= kInfinity && sum != 0) value = digit == kInfinity + 2 ? NAN : value * INFINITY;
    FUSEGRAD_UNROLL
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) value += cuda::shuffle_xor(value, lanes);
    return value;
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
