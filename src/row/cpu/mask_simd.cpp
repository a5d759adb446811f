// Draws mask bytes a vector at a time; bit for bit what draw_mask_byte gives.
#include "core/philox.h"
#include "core/simd.h"
#include "row/engine.h"

namespace fusegrad::row::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {
namespace {

// A Philox word in the low half of each 64-bit lane, where one instruction can multiply it.
struct VectorPhilox {
  using Word = Vector<uint64_t>;

  static FUSEGRAD_INLINE WideProduct<Word> multiply(Word word, uint32_t factor) {
    const Word product = multiply_low_halves(word, factor);
    return {product >> 32, product};
  }

  static FUSEGRAD_INLINE Word multiply_low_halves(Word word, uint32_t factor) {
    const Word factors = Word{} + factor;
#if FUSEGRAD_ISA == 2
    return Word(_mm512_maskz_mul_epu32(0xFF, __m512i(word), __m512i(factors)));
#elif FUSEGRAD_ISA == 1
    return Word(_mm256_mul_epu32(__m256i(word), __m256i(factors)));
#elif defined(__x86_64__)
    return Word(_mm_mul_epu32(__m128i(word), __m128i(factors)));
#else
    return (word & 0xFFFFFFFFU) * factors;
#endif
  }
};

using Word = VectorPhilox::Word;
constexpr int kBytes = sizeof(Word) / sizeof(uint64_t);

FUSEGRAD_INLINE Vector<uint8_t, kBytes> draw(uint64_t seed, Word rows, Word bytes,
                                             uint16_t threshold) {
  const auto block = mask_block<VectorPhilox>(seed, rows, bytes);
  // Each lane of `kept` gathers the bits of one block, spread over its four 16-bit quarters.
  Word kept{};
  for (int half = 0; half < 2; ++half) {
    const Word draws = (block.words[2 * half] & 0xFFFFFFFFU) | block.words[2 * half + 1] << 32;
    const auto keeps = bit_cast<Vector<uint16_t>>(draws) >= threshold;
    kept |= bit_cast<Word>(keeps) & (uint64_t{0x0008000400020001} << (4 * half));
  }
  kept |= kept >> 32;
  kept |= kept >> 16;
  return __builtin_convertvector(kept, Vector<uint8_t, kBytes>);
}

}  // namespace
}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void draw_mask_rows(const Dropout& dropout, int64_t columns, int64_t begin, int64_t end) {
  using FUSEGRAD_ISA_NAMESPACE::kBytes;
  using FUSEGRAD_ISA_NAMESPACE::Word;
  const int64_t row_bytes = dropout.row_bytes;
  const int64_t total = (end - begin) * row_bytes;
  if (total == 0) return;
  uint8_t* mask = dropout.mask + begin * row_bytes;
  if (dropout.threshold > 0xFFFFU) {
    __builtin_memset(mask, 0, total);
    return;
  }

  // Lanes run on from one row into the next, so narrow rows waste none.
  Word rows{};
  Word bytes{};
  for (int i = 0; i < kBytes; ++i) {
    rows[i] = begin + i / row_bytes;
    bytes[i] = i % row_bytes;
  }
  const uint64_t seed = dropout.read_seed();
  const auto threshold = static_cast<uint16_t>(dropout.threshold);
  const uint64_t row_step = kBytes / row_bytes;
  const uint64_t byte_step = kBytes % row_bytes;
  for (int64_t done = 0; done < total; done += kBytes) {
    const auto drawn = FUSEGRAD_ISA_NAMESPACE::draw(seed, rows, bytes, threshold);
    if (done + kBytes <= total) {
      __builtin_memcpy(mask + done, &drawn, kBytes);
    } else {
      __builtin_memcpy(mask + done, &drawn, total - done);
    }
    bytes += byte_step;
    const Word wrapped = (static_cast<uint64_t>(row_bytes - 1) - bytes) >> 63;
    rows += row_step + wrapped;
    bytes -= -wrapped & static_cast<uint64_t>(row_bytes);
  }

  if (columns % 8 != 0) {
    for (int64_t last = row_bytes - 1; last < total; last += row_bytes) {
      mask[last] &= (1U << (columns % 8)) - 1;
    }
  }
}

template void draw_mask_rows<kIsa>(const Dropout&, int64_t, int64_t, int64_t);

}  // namespace fusegrad::row::cpu
