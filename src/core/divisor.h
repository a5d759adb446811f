// Division by a number that is known before a kernel starts.
#pragma once

#include <bit>
#include <cstdint>

#include "core/compiler.h"

namespace fusegrad {

// Divides numbers below 2^31 by multiplying with a reciprocal that was rounded up.
struct Divisor {
  uint32_t value;
  uint32_t reciprocal;
  uint32_t shift;

  static Divisor of(int64_t divisor) {
    const auto value = static_cast<uint32_t>(divisor);
    const uint32_t shift = 31 + std::bit_width(value - 1);
    return {value, static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, value)), shift};
  }

  [[nodiscard]] FUSEGRAD_INLINE uint32_t into(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{dividend} * reciprocal >> shift);
  }
};

}  // namespace fusegrad
