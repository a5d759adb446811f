// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC 2011), and the mask bits drawn from it.
#pragma once

#include <cstdint>

#include "core/compiler.h"

namespace fusegrad {

template <class Word>
struct PhiloxBlock {
  Word words[4];
};

template <class Word>
struct WideProduct {
  Word high;
  Word low;
};

// How one word multiplies. The CPU kernels have a twin for a vector of words.
struct ScalarPhilox {
  using Word = uint32_t;

  static FUSEGRAD_INLINE WideProduct<Word> multiply(Word word, uint32_t factor) {
#ifdef __CUDA_ARCH__
    return {__umulhi(word, factor), word * factor};
#else
    return {static_cast<Word>(uint64_t{word} * factor >> 32), word * factor};
#endif
  }
};

// Only the low 32 bits of a Word count, so it may be wider.
template <class Lanes = ScalarPhilox, class Word = typename Lanes::Word>
FUSEGRAD_INLINE PhiloxBlock<Word> philox(PhiloxBlock<Word> block, uint64_t key) {
  auto key_low = static_cast<uint32_t>(key);
  auto key_high = static_cast<uint32_t>(key >> 32);
#ifndef __CUDACC__
#pragma GCC unroll 10
#endif
  for (int round = 0; round < 10; ++round) {
    const auto first = Lanes::multiply(block.words[0], 0xD2511F53U);
    const auto second = Lanes::multiply(block.words[2], 0xCD9E8D57U);
    block = {{second.high ^ block.words[1] ^ key_low, second.low,
              first.high ^ block.words[3] ^ key_high, first.low}};
    key_low += 0x9E3779B9U;
    key_high += 0xBB67AE85U;
  }
  return block;
}

// The block behind one byte of a mask. The seed goes into the counter and the key is zero, which
// makes the round keys constants and saves a third of the work.
template <class Lanes = ScalarPhilox, class Index>
FUSEGRAD_INLINE auto mask_block(uint64_t seed, Index row, Index byte) {
  using Word = typename Lanes::Word;
  return philox<Lanes>(PhiloxBlock<Word>{{static_cast<Word>(row), static_cast<Word>(byte),
                                          static_cast<Word>((row >> 32) ^ seed),
                                          static_cast<Word>((byte ^ seed) >> 32)}},
                       0);
}

// The block's eight 16-bit draws, low half first, keep their columns when at least `threshold`.
FUSEGRAD_INLINE uint32_t draw_mask_byte(uint64_t seed, uint64_t row, uint64_t byte,
                                        uint32_t threshold) {
  const auto block = mask_block(seed, row, byte);
#if __CUDA_ARCH__ >= 900
  // This chip clamps both halves of a word at once, to 1 above the largest dropped draw or else 0.
  const uint32_t dropped = (threshold - 1) * 0x10001U;
  const uint32_t negated = ((1 - threshold) & 0xFFFFU) * 0x10001U;
  uint32_t halves = 0;
  for (int i = 3; i >= 0; --i) {
    halves = 4 * halves + __viaddmin_u16x2(__vmaxu2(block.words[i], dropped), negated, 0x10001U);
  }
  return threshold == 0 ? 0xFFU : (halves + (halves >> 15)) & 0xFFU;
#else
  // Comparing in the high half spares a mask for the low draw and a shift for the high one.
  const uint32_t bound = threshold << 16;
  uint32_t bits = 0;
  for (int i = 0; i < 4; ++i) {
    if (block.words[i] << 16 >= bound) bits |= 1U << (2 * i);
    if (block.words[i] >= bound) bits |= 2U << (2 * i);
  }
  return threshold > 0xFFFFU ? 0 : bits;
#endif
}

}  // namespace fusegrad
