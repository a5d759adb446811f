// Draws mask bytes a vector at a time; bit for bit what draw_mask_byte gives.
#include "core/philox.h"
#include "row/cpu/vector.h"
#include "row/engine.h"

namespace fusegrad::row::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {
namespace {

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

template void draw_mask_rows<FUSEGRAD_ISA_NAMESPACE::kIsa>(const Dropout&, int64_t, int64_t,
                                                           int64_t);

}  // namespace fusegrad::row::cpu
