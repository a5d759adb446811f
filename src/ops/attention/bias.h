// What is added to a score: a dense tensor, and tables by distance and by time.
#pragma once

#include <cstdint>

#include "core/floats.h"
#include "core/sequences.h"
#include "ops/attention/buckets.h"

namespace fusegrad::attention {

// Of a tensor that is broadcast to [B, H, N, N].
struct PairStrides {
  int64_t sequence = 0;
  int64_t head = 0;
  int64_t query = 0;
  int64_t key = 0;

  static PairStrides of(const Dims& sizes, const Dims& strides) {
    const auto from_end = [&](size_t place) {
      const bool exists = place <= sizes.size() && sizes[sizes.size() - place] > 1;
      return exists ? strides[sizes.size() - place] : 0;
    };
    return {from_end(4), from_end(3), from_end(2), from_end(1)};
  }

  [[nodiscard]] FUSEGRAD_INLINE int64_t at(int64_t b, int h, int i, int j) const {
    return b * sequence + h * head + i * query + j * key;
  }
};

inline int heads_of(const TensorSpec& table) {
  return table.sizes.size() == 2 ? static_cast<int>(table.sizes[1]) : 1;
}

// A copy in the accumulation type, with each head's entries together.
struct Table {
  void* data = nullptr;
  // 0 if the heads share it.
  int64_t head_stride = 0;

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE const Real* of_head(int head) const {
    return static_cast<const Real*>(data) + head * head_stride;
  }
};

struct Bias {
  const void* dense = nullptr;
  DType dense_dtype = DType::kFloat32;
  PairStrides dense_strides;
  // Entry `j - i + middle` is for query i and key j.
  Table position;
  int middle = 0;
  bool clamps_gaps = false;
  Table time;
  Buckets buckets;
  // By row.
  const int64_t* query_times = nullptr;
  const int64_t* key_times = nullptr;

  [[nodiscard]] FUSEGRAD_INLINE bool exists() const {
    return dense != nullptr || position.data != nullptr || time.data != nullptr;
  }

  [[nodiscard]] FUSEGRAD_INLINE bool varies_by_head() const {
    return (dense_strides.head | position.head_stride | time.head_stride) != 0;
  }

  // 0 without a time table.
  [[nodiscard]] FUSEGRAD_INLINE int bucket(const Sequence& sequence, int i, int j) const {
    if (time.data == nullptr) return 0;
    const int64_t query = query_times[sequence.start + i];
    const int64_t key = key_times[sequence.start + j];
    return buckets.between(query, clamps_gaps ? lesser(key, query) : key);
  }

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Real at(const Sequence& sequence, int head, int i, int j,
                                        int bucket) const {
    Real sum = 0;
    if (dense != nullptr) {
      sum = load_as<Real>(dense_dtype, dense, dense_strides.at(sequence.index, head, i, j));
    }
    if (position.data != nullptr) sum += position.of_head<Real>(head)[j - i + middle];
    if (time.data != nullptr) sum += time.of_head<Real>(head)[bucket];
    return sum;
  }
};

// Makes a call's tables and cells, an index at a time.
struct TablePreparation {
  struct Copy {
    const void* from = nullptr;
    DType dtype = DType::kFloat32;
    int64_t entry_stride = 0;
    int64_t head_stride = 0;
    int64_t entries = 0;
    int64_t count = 0;
    void* to = nullptr;

    template <class Real>
    FUSEGRAD_INLINE void run(int64_t index) const {
      const int64_t place = index % entries * entry_stride + index / entries * head_stride;
      static_cast<Real*>(to)[index] = load_as<Real>(dtype, from, place);
    }
  };

  Copy position;
  Copy time;
  Buckets buckets;

  [[nodiscard]] int cell_count() const { return buckets.cells != nullptr ? Buckets::kCells : 0; }

  FUSEGRAD_INLINE void make_cell(int index) const {
    const_cast<Cell*>(buckets.cells)[index] = buckets.make_cell(index);
  }
};

}  // namespace fusegrad::attention
