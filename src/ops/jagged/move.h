// Padding and unpadding as one pass: each row of the result is a copy of some row, or is filled.
#pragma once

#include <cstdint>

#include "core/copy.h"
#include "core/sequences.h"

namespace fusegrad::jagged {

// Strides count bytes. The result is contiguous.
struct Move {
  Sequences sequences;
  bool pads;
  const char* from;
  int64_t from_sequence_stride;
  int64_t from_row_stride;
  char* to;
  int64_t rows;
  int64_t row_bytes;
  // One element, repeated.
  Bytes16 fill;

  // Null for a row that is filled.
  [[nodiscard]] FUSEGRAD_INLINE const char* source_of(int64_t row) const {
    const int64_t index = pads ? row / sequences.max_length : sequences.first_reaching(row);
    if (index == sequences.count) return nullptr;
    const Sequence sequence = sequences.at(index);
    const int64_t place = row - (pads ? index * sequences.max_length : sequence.start);
    if (place < 0 || place >= sequence.length) return nullptr;
    return from + (pads ? sequence.start * from_row_stride : index * from_sequence_stride) +
           place * from_row_stride;
  }
};

void run_on_gpu(const Context& context, const Move& move);

}  // namespace fusegrad::jagged
