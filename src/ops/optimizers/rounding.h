// Stochastic rounding to 16 bits. `Bits` is a uint32_t and `Float` a float, or a vector of each.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/floats.h"

namespace fusegrad::optimizers {

// MurmurHash3's finaliser. Unlike Philox it gives one element's bits at one element's cost.
template <class Bits>
FUSEGRAD_INLINE Bits scramble(Bits bits) {
  bits = (bits ^ (bits >> 16)) * 0x85EBCA6BU;
  bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
  return bits ^ (bits >> 16);
}

// An element's random bits are `scramble(key + its place in the table)`.
FUSEGRAD_INLINE uint32_t rounding_key(int64_t seed, int64_t number, int64_t step) {
  const int64_t words[]{seed, seed >> 32, number, step, step >> 32};
  uint32_t key = 0;
  for (const int64_t word : words) {
    key = scramble((key + 0x9E3779B9U) ^ static_cast<uint32_t>(word));
  }
  return key;
}

// One of the two values of T next to `value`, the nearer with the greater chance.
template <class T, class Float, class Bits>
FUSEGRAD_INLINE Float dither(Float value, Bits random) {
  constexpr bool kIsHalf = std::is_same_v<T, Float16>;
  constexpr uint32_t kDropped = kIsHalf ? 0x1FFFU : 0xFFFFU;
  const auto bits = bit_cast<Bits>(value);
  const Bits size = bits & 0x7FFFFFFFU;
  Bits rounded = (size + (random & kDropped)) & ~kDropped;
  if constexpr (kIsHalf) {
    // Subnormal values are spaced as those just above the least normal one.
    const auto lifted = bit_cast<Bits>(bit_cast<Float>(size) + 0x1p-14F);
    const auto small = bit_cast<Float>((lifted + (random & kDropped)) & ~kDropped) - 0x1p-14F;
    rounded = size < (113U << 23) ? bit_cast<Bits>(small) : rounded;
  }
  // Beyond T's largest value the other neighbour is infinity, which chance must not pick.
  constexpr uint32_t kLargestSize = kIsHalf ? 0x477FE000U : 0x7F7F0000U;
  return bit_cast<Float>(size < kLargestSize ? rounded | (bits & 0x80000000U) : bits);
}

}  // namespace fusegrad::optimizers
