// A batch of sequences, which lie end to end or are padded to one length.
#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/compiler.h"
#include "core/staging.h"

namespace fusegrad {

// Leaves room for the sum of two positions in an int.
inline constexpr int64_t kLongestSequence = (int64_t{1} << 30) - 1;

// Contiguous, int32 or int64.
struct Integers {
  const void* data = nullptr;
  bool is_int64 = true;

  static Integers read(Staging& staging, const char* name, const TensorView& view) {
    return {staging.read_contiguous(name, view), view.dtype == DType::kInt64};
  }

  FUSEGRAD_INLINE int64_t operator[](int64_t index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index]
                    : static_cast<const int32_t*>(data)[index];
  }
};

struct Sequence {
  int64_t index;
  int64_t start;
  int length;
};

struct Sequences {
  // Null if every sequence has `max_length` rows.
  Integers offsets;
  int64_t count = 0;
  int64_t rows = 0;
  int max_length = 0;

  [[nodiscard]] FUSEGRAD_INLINE bool is_jagged() const { return offsets.data != nullptr; }

  // For `index` up to and including `count`.
  [[nodiscard]] FUSEGRAD_INLINE int64_t offset(int64_t index) const {
    return is_jagged() ? offsets[index] : index * max_length;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool allows(int64_t start, int64_t end) const {
    return 0 <= start && start <= end && end <= rows && end - start <= max_length;
  }

  // A GPU's threads run on for a while after an assert, so one with bad offsets is empty.
  [[nodiscard]] FUSEGRAD_INLINE Sequence at(int64_t index) const {
    const int64_t start = offset(index);
    const int64_t end = offset(index + 1);
    if (!allows(start, end)) return {index, 0, 0};
    return {index, start, static_cast<int>(end - start)};
  }

  // The first that ends after `row`, or `count`.
  [[nodiscard]] FUSEGRAD_INLINE int64_t first_reaching(int64_t row) const {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (offset(middle + 1) > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  // Rows before the first sequence and after the last one belong to none.
  [[nodiscard]] FUSEGRAD_INLINE int64_t first_row() const { return within_rows(offset(0)); }
  [[nodiscard]] FUSEGRAD_INLINE int64_t end_row() const { return within_rows(offset(count)); }

 private:
  [[nodiscard]] FUSEGRAD_INLINE int64_t within_rows(int64_t row) const {
    return greater<int64_t>(lesser(row, rows), 0);
  }
};

// These read no data.
void check_offsets(const Check& check, const TensorSpec& offsets);
void check_max_length(const Check& check, const char* name, int64_t length);

// On the CPU it checks the offsets' values. On a GPU, a kernel of the call asserts them.
Sequences read_sequences(const Check& check, const Context& context, Staging& staging,
                         const TensorView& offsets, int64_t rows, int64_t max_length);

}  // namespace fusegrad
