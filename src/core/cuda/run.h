// Adjacent elements that a thread moves with one access.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/cuda/simt.h"
#include "core/floats.h"

namespace fusegrad::cuda {

// Adjacent 16-bit floats share a register. More than 16 bytes take several accesses.
template <class T, int kCount>
struct alignas(kCount * sizeof(T) < 16 ? kCount * sizeof(T) : 16) Run {
  static constexpr int kPerWord = sizeof(T) == 2 && kCount > 1 ? 2 : 1;
  using Word =
      std::conditional_t<sizeof(T) == 2, std::conditional_t<kCount == 1, uint16_t, uint32_t>, T>;

  Word words[kCount / kPerWord];

  static FUSEGRAD_DEVICE Run load(const T* from) { return *reinterpret_cast<const Run*>(from); }
  FUSEGRAD_DEVICE void store(T* to) const { *reinterpret_cast<Run*>(to) = *this; }

  FUSEGRAD_DEVICE Wide<T> operator[](int i) const {
    if constexpr (sizeof(T) == 2) {
      return unpack_half<T>(words[i / kPerWord], i % kPerWord);
    } else {
      return words[i];
    }
  }

  static FUSEGRAD_DEVICE Run rounded(const Wide<T> (&values)[kCount]) {
    Run run;
    for (int i = 0; i < kCount; i += kPerWord) {
      if constexpr (sizeof(T) == 2) {
        run.words[i / kPerWord] =
            static_cast<Word>(pack_halves<T>(values[i], values[i + kPerWord - 1]));
      } else {
        run.words[i] = values[i];
      }
    }
    return run;
  }
};

// Calls `visit` with a zero of `dtype`'s type and, as a constant, `access`: 1, 2 or 16 bytes'
// worth.
template <class Visit>
auto with_run_type(DType dtype, int access, Visit visit) {
  return with_float_type(dtype, [&](auto zero) {
    if (access == 1) return visit(zero, std::integral_constant<int, 1>{});
    if (access == 2) return visit(zero, std::integral_constant<int, 2>{});
    return visit(zero, std::integral_constant<int, 16 / sizeof(zero)>{});
  });
}

}  // namespace fusegrad::cuda
