// Division of an index that may pass 2^31, and seldom does.
#pragma once

#include <cstdint>

#include "core/divisor.h"

namespace fusegrad {

class LongDivisor {
 public:
  struct Parts {
    int64_t quotient;
    int64_t remainder;
  };

  // For dividends in [0, end).
  LongDivisor(int64_t divisor, int64_t end)
      : value_(divisor),
        is_short_(greater(divisor, end) < int64_t{1} << 31),
        short_(Divisor::of(is_short_ ? divisor : 1)) {}

  [[nodiscard]] FUSEGRAD_INLINE Parts split(int64_t dividend) const {
    if (!is_short_) [[unlikely]] {
      return {dividend / value_, dividend % value_};
    }
    const auto low = static_cast<uint32_t>(dividend);
    const uint32_t quotient = short_.into(low);
    return {quotient, low - quotient * short_.value};
  }

 private:
  int64_t value_;
  bool is_short_;
  Divisor short_;
};

}  // namespace fusegrad
