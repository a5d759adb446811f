// How a thread finds a unit, which is a few results along n, in the three tensors.
#pragma once

#include <cstdint>

#include "core/cuda/simt.h"
#include "core/divisor.h"
#include "ops/matmul/direct/pass.h"

namespace fusegrad::matmul::direct {

// Offsets in elements.
struct Place {
  int64_t a = 0;
  int64_t b = 0;
  int64_t c = 0;
  bool ends_row = false;
};

struct Units {
  // With 32-bit strides, each term of an offset is one instruction.
  struct Digit {
    Divisor size;
    int32_t a;
    int32_t b;
    int32_t c;
  };

  // Innermost first. The outermost, which needs no division, is always in the last place.
  Digit digits[kKeptAxes];
  int rank;
  uint32_t count;

  static Units of(const Pass& pass, int columns) {
    Units units{.digits = {}, .rank = 0, .count = 1};
    for (const Axis& axis : pass.kept) {
      if (units.rank > 0 && axis.size == 1) continue;
      const int64_t width = units.rank == 0 ? columns : 1;
      const auto stride = [&](int64_t each) { return static_cast<int32_t>(each * width); };
      const Divisor size = Divisor::of(ceil_div(axis.size, width));
      units.digits[units.rank++] = {size, stride(axis.a), stride(axis.b), stride(axis.c)};
      units.count *= size.value;
    }
    units.digits[kKeptAxes - 1] = units.digits[units.rank - 1];
    return units;
  }

  [[nodiscard]] FUSEGRAD_DEVICE Place locate(uint32_t unit) const {
    Place place;
    const auto move = [&](const Digit& digit, uint32_t index) {
      const int64_t by = static_cast<int32_t>(index);
      place.a += by * digit.a;
      place.b += by * digit.b;
      place.c += by * digit.c;
    };
    const auto take = [&](const Digit& digit) {
      const uint32_t rest = digit.size.into(unit);
      const uint32_t index = unit - rest * digit.size.value;
      move(digit, index);
      unit = rest;
      return index;
    };
    place.ends_row = take(digits[0]) + 1 == digits[0].size.value;
    if (rank > 2) take(digits[1]);
    if (rank > 3) take(digits[2]);
    move(digits[3], unit);
    return place;
  }
};

}  // namespace fusegrad::matmul::direct
