// The floating-point element types, and their conversions in portable code.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/compiler.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// The type in which arithmetic on T is done.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
inline constexpr T kLargest = std::numeric_limits<T>::max();

// After this factor, 2^40 squared distances between any finite values have a finite sum.
template <class T>
inline constexpr T kShrink = static_cast<T>(sizeof(T) == 4 ? 0x1p-86 : 0x1p-534);

template <class To, class From>
FUSEGRAD_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// The conversions below take a uint32_t and a float, or a SIMD vector of each.

template <class Float, class Bits>
FUSEGRAD_INLINE Float from_bfloat16(Bits bits) {
  return bit_cast<Float>(bits << 16);
}

template <class Bits, class Float>
FUSEGRAD_INLINE Bits to_bfloat16(Float value) {
  const auto bits = bit_cast<Bits>(value);
  const Bits nearest_even = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? Bits{} + 0x7FC0U : nearest_even;
}

template <class Float, class Bits>
FUSEGRAD_INLINE Float from_float16(Bits bits) {
  const Bits magnitude = bits & 0x7FFFU;
  const Bits normal = (magnitude << 13) + (112U << 23);
  // The last bit of a float in [0.5, 1) is worth 2^-24, as is a subnormal float16's.
  const auto subnormal = bit_cast<Bits>(bit_cast<Float>(magnitude | 0x3F000000U) - 0.5F);
  const Bits finite = magnitude < 0x400U ? subnormal : normal;
  return bit_cast<Float>((magnitude < 0x7C00U ? finite : normal | 0x7F800000U) |
                         ((bits & 0x8000U) << 16));
}

template <class Bits, class Float>
FUSEGRAD_INLINE Bits to_float16(Float value) {
  const auto bits = bit_cast<Bits>(value);
  const Bits magnitude = bits & 0x7FFFFFFFU;
  const Bits normal = (magnitude - (112U << 23) + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Float>(magnitude) + 0.5F) - 0x3F000000U;
  const Bits finite = magnitude < (113U << 23) ? subnormal : normal;
  const Bits beyond = magnitude > 0x7F800000U ? Bits{} + 0x7E00U : Bits{} + 0x7C00U;
  return (magnitude < (143U << 23) ? finite : beyond) | ((bits >> 16) & 0x8000U);
}

template <class T>
FUSEGRAD_INLINE Wide<T> widen(T value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return from_float16<float>(uint32_t{value.bits});
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return from_bfloat16<float>(uint32_t{value.bits});
  } else {
    return value;
  }
}

// Rounds to nearest, ties to even.
template <class T>
FUSEGRAD_INLINE T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return {static_cast<uint16_t>(to_float16<uint32_t>(value))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {static_cast<uint16_t>(to_bfloat16<uint32_t>(value))};
  } else {
    return value;
  }
}

constexpr bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32 ||
         dtype == DType::kFloat64;
}

// Calls `visit` with a zero of the type that a floating-point `dtype` names.
template <class Visit>
auto with_float_type(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kFloat16: return visit(Float16{});
    case DType::kBFloat16: return visit(BFloat16{});
    case DType::kFloat64: return visit(double{});
    default: return visit(float{});
  }
}

// An element of a 16-bit type or of `Real` itself.
template <class Real>
FUSEGRAD_INLINE Real load_as(DType dtype, const void* data, int64_t index) {
  switch (dtype) {
    case DType::kFloat16: return widen(static_cast<const Float16*>(data)[index]);
    case DType::kBFloat16: return widen(static_cast<const BFloat16*>(data)[index]);
    default: return static_cast<const Real*>(data)[index];
  }
}

FUSEGRAD_INLINE void store_as(DType dtype, void* data, int64_t index, double value) {
  const auto single = static_cast<float>(value);
  switch (dtype) {
    case DType::kFloat16: static_cast<Float16*>(data)[index] = narrow<Float16>(single); break;
    case DType::kBFloat16: static_cast<BFloat16*>(data)[index] = narrow<BFloat16>(single); break;
    case DType::kFloat64: static_cast<double*>(data)[index] = value; break;
    default: static_cast<float*>(data)[index] = single;
  }
}

}  // namespace fusegrad
