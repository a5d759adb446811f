#include "core/sequences.h"

namespace fusegrad {

void check_offsets(const Check& check, const TensorSpec& offsets) {
  check.rank("offsets", offsets, 1);
  check.integral("offsets", offsets);
  check(offsets.sizes[0] > 0, "offsets must have at least one element, but has none");
}

void check_max_length(const Check& check, const char* name, int64_t length) {
  check(0 <= length && length <= kLongestSequence, name, " must be in [0, 2^30), but is ", length);
}

Sequences read_sequences(const Check& check, const Context& context, Staging& staging,
                         const TensorView& offsets, int64_t rows, int64_t max_length) {
  const Sequences sequences{Integers::read(staging, "offsets", offsets), offsets.sizes[0] - 1, rows,
                            static_cast<int>(max_length)};
  if (context.device != Device::kCpu) return sequences;
  for (int64_t i = 0; i <= sequences.count; ++i) {
    const int64_t offset = sequences.offset(i);
    check(0 <= offset && offset <= rows, "offsets must be in [0, ", rows, "], but holds ", offset);
  }
  for (int64_t i = 0; i < sequences.count; ++i) {
    const int64_t length = sequences.offset(i + 1) - sequences.offset(i);
    check(0 <= length && length <= max_length, "offsets must give lengths in [0, ", max_length,
          "], but gives ", length);
  }
  return sequences;
}

}  // namespace fusegrad
