// SIMD values for the instruction set that this file is being compiled for.
//
// Arithmetic is the compiler's vector extension, so it also serves Arm. Intrinsics cover what
// that leaves slow on x86: 16-bit floats, partial accesses, bit masks and wide multiplies.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/cpu.h"
#include "core/floats.h"

// Each build of this file has its own namespace, so the linker cannot mix them.
namespace fusegrad {  // NOLINT(modernize-concat-nested-namespaces)
inline namespace FUSEGRAD_ISA_NAMESPACE {

inline constexpr Isa kIsa = static_cast<Isa>(FUSEGRAD_ISA);
inline constexpr int kVectorBytes = 16 << FUSEGRAD_ISA;

template <class T, int kLanes>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias.
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
};

template <class T, int kLanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, kLanes>::Type;

template <class T>
struct Pack {
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

  Vector<T> lanes;

  FUSEGRAD_INLINE Pack(T value = 0) : lanes(value - Vector<T>{}) {}
  FUSEGRAD_INLINE Pack(Vector<T> lanes) : lanes(lanes) {}

  friend FUSEGRAD_INLINE Pack operator+(Pack a, Pack b) { return a.lanes + b.lanes; }
  friend FUSEGRAD_INLINE Pack operator-(Pack a, Pack b) { return a.lanes - b.lanes; }
  friend FUSEGRAD_INLINE Pack operator*(Pack a, Pack b) { return a.lanes * b.lanes; }
  friend FUSEGRAD_INLINE Pack operator/(Pack a, Pack b) { return a.lanes / b.lanes; }

  friend FUSEGRAD_INLINE Pack fma(Pack a, Pack b, Pack c) {
#if FUSEGRAD_ISA == 2
    if constexpr (sizeof(T) == 4) return Vector<T>(_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes));
    if constexpr (sizeof(T) == 8) return Vector<T>(_mm512_fmadd_pd(a.lanes, b.lanes, c.lanes));
#elif FUSEGRAD_ISA == 1
    if constexpr (sizeof(T) == 4) return Vector<T>(_mm256_fmadd_ps(a.lanes, b.lanes, c.lanes));
    if constexpr (sizeof(T) == 8) return Vector<T>(_mm256_fmadd_pd(a.lanes, b.lanes, c.lanes));
#else
    return a * b + c;
#endif
  }

  // Zeroes the lanes whose bit is clear.
  [[nodiscard]] FUSEGRAD_INLINE Pack where(uint32_t bits) const {
#if FUSEGRAD_ISA == 2
    if constexpr (sizeof(T) == 4) return Vector<T>(_mm512_maskz_mov_ps(bits, lanes));
    if constexpr (sizeof(T) == 8) return Vector<T>(_mm512_maskz_mov_pd(bits, lanes));
#else
    Vector<Integer> lane_bits{};
    for (int i = 0; i < kLanes; ++i) lane_bits[i] = Integer{1} << i;
    const Vector<Integer> set = (lane_bits & static_cast<Integer>(bits)) == lane_bits;
    return bit_cast<Vector<T>>(bit_cast<Vector<Integer>>(lanes) & set);
#endif
  }

  [[nodiscard]] FUSEGRAD_INLINE T total() const { return total_of<kLanes>(lanes); }

 private:
  template <int kCount>
  static FUSEGRAD_INLINE T total_of(Vector<T, kCount> values) {
    if constexpr (kCount == 2) {
      return values[0] + values[1];
    } else {
      struct Halves {
        Vector<T, kCount / 2> low, high;
      };
      const auto halves = bit_cast<Halves>(values);
      return total_of<kCount / 2>(halves.low + halves.high);
    }
  }
};

// Within 2 units in the last place. It is infinite from 88.4 and zero below -87.7, which is a
// little early at both ends, and no matter to a sigmoid.
FUSEGRAD_INLINE Pack<float> exp(Pack<float> value) {
  Vector<float> x = value.lanes;
  x = x < -88.0F ? Vector<float>{} - 88.0F : x;
  x = x > 89.0F ? Vector<float>{} + 89.0F : x;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Pack<float> shifted = fma(Pack<float>(x), 1.44269504F, 12582912.0F);
  const Pack<float> exponent = shifted - 12582912.0F;
  // The two constants sum to ln 2; the first has so few bits that its product is exact.
  const Pack<float> rest = fma(exponent, 2.12194440e-4F, fma(exponent, -0.693359375F, x));
  Pack<float> series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
    series = fma(series, rest, term);
  }
  return series * bit_cast<Vector<float>>((bit_cast<Vector<uint32_t>>(shifted.lanes) + 127U) << 23);
}

FUSEGRAD_INLINE Pack<double> exp(Pack<double> value) {
  for (int i = 0; i < Pack<double>::kLanes; ++i) value.lanes[i] = __builtin_exp(value.lanes[i]);
  return value;
}

// As many elements of type T as a Pack of their accumulation type has lanes.
template <class T>
struct Stored {
  static constexpr int kLanes = Pack<Wide<T>>::kLanes;
  using Bits = Vector<std::conditional_t<sizeof(T) == 2, uint16_t, T>, kLanes>;

  Bits bits;

  // Reads `count` elements, and makes the rest zero.
  static FUSEGRAD_INLINE Stored load(const T* from, int count) {
    Stored stored{};
    if (count == kLanes) {
      __builtin_memcpy(&stored.bits, from, sizeof(Bits));
      return stored;
    }
#if FUSEGRAD_ISA == 2
    if constexpr (sizeof(T) == 2) return {Bits(_mm256_maskz_loadu_epi16(first(count), from))};
    if constexpr (sizeof(T) == 4) return {Bits(_mm512_maskz_loadu_ps(first(count), from))};
    if constexpr (sizeof(T) == 8) return {Bits(_mm512_maskz_loadu_pd(first(count), from))};
#else
    __builtin_memcpy(&stored.bits, from, count * sizeof(T));
    return stored;
#endif
  }

  FUSEGRAD_INLINE void store(T* to, int count) const {
    if (count == kLanes) {
      __builtin_memcpy(to, &bits, sizeof(Bits));
      return;
    }
#if FUSEGRAD_ISA == 2
    if constexpr (sizeof(T) == 2) _mm256_mask_storeu_epi16(to, first(count), __m256i(bits));
    if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, first(count), bits);
    if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, first(count), bits);
#else
    __builtin_memcpy(to, &bits, count * sizeof(T));
#endif
  }

  [[nodiscard]] FUSEGRAD_INLINE Pack<Wide<T>> widen() const {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return from_bfloat16<Vector<float>>(extend(bits));
    } else if constexpr (std::is_same_v<T, Float16>) {
#if FUSEGRAD_ISA == 2
      return Vector<float>(_mm512_maskz_cvtph_ps(0xFFFF, __m256i(bits)));
#elif FUSEGRAD_ISA == 1
      return Vector<float>(_mm256_cvtph_ps(__m128i(bits)));
#else
      return from_float16<Vector<float>>(extend(bits));
#endif
    } else {
      return bits;
    }
  }

  static FUSEGRAD_INLINE Stored narrow(Pack<Wide<T>> value) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      return {truncate(to_bfloat16<Vector<uint32_t>>(value.lanes))};
    } else if constexpr (std::is_same_v<T, Float16>) {
#if FUSEGRAD_ISA == 2
      return {Bits(_mm512_maskz_cvtps_ph(0xFFFF, value.lanes, _MM_FROUND_TO_NEAREST_INT))};
#elif FUSEGRAD_ISA == 1
      return {Bits(_mm256_cvtps_ph(value.lanes, _MM_FROUND_TO_NEAREST_INT))};
#else
      return {truncate(to_float16<Vector<uint32_t>>(value.lanes))};
#endif
    } else {
      return {value.lanes};
    }
  }

 private:
  static FUSEGRAD_INLINE uint32_t first(int count) { return (1U << count) - 1; }

  static FUSEGRAD_INLINE Vector<uint32_t> extend(Bits halves) {
#if FUSEGRAD_ISA == 2
    return Vector<uint32_t>(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(halves)));
#elif FUSEGRAD_ISA == 1
    return Vector<uint32_t>(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
    return __builtin_convertvector(halves, Vector<uint32_t>);
#endif
  }

  static FUSEGRAD_INLINE Bits truncate(Vector<uint32_t> words) {
#if FUSEGRAD_ISA == 2
    return Bits(_mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(words)));
#elif FUSEGRAD_ISA == 1
    return Bits(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)),
                                 _mm256_extracti128_si256(__m256i(words), 1)));
#else
    return __builtin_convertvector(words, Bits);
#endif
  }
};

// Calls `visit(column, count)` for each vector of a row.
template <int kLanes, class Visit>
FUSEGRAD_INLINE void for_each_vector(int64_t begin, int64_t end, Visit visit) {
  for (; begin + kLanes <= end; begin += kLanes) visit(begin, kLanes);
  if (begin < end) visit(begin, static_cast<int>(end - begin));
}

}  // namespace FUSEGRAD_ISA_NAMESPACE
}  // namespace fusegrad
