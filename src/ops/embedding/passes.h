// The passes that the embedding operators are made of. Each runs on either device.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "fusegrad/context.h"
#include "ops/embedding/operands.h"
#include "ops/embedding/runs.h"

namespace fusegrad::embedding {

// Fills the contiguous `out` with the table's rows.
struct Lookup {
  Ids ids;
  Rows table;
  // Unlike other passes, it takes any: a copy of the table could cost more than the lookup.
  int64_t column_stride = 1;
  int64_t width = 0;
  void* out = nullptr;
};

// Zeroes the rows that the segmented sum did not write.
struct ClearUnwritten {
  Results results;
  int64_t rows = 0;
};

// Stands for all the remaining levels of a segmented sum. Only the GPU has it.
struct MergeSlots {
  // As in `SumRuns`.
  Terms slots;
  Terms sorted;
  int64_t width = 0;
  int access = 1;
  Results results;
};

// A stable radix sort of the entries `id << key_shift | position`, lowest digit first. The first
// digit drops the gaps.
struct Sort {
  // The ids that a block or a task takes. The GPU sorts one tile in one launch.
  static constexpr int kGpuTile = 4096;
  static constexpr int kCpuTile = 32768;
  static constexpr int kMaxDigitBits = 10;

  Ids ids;
  int key_shift = 0;
  int digit_bits = 1;
  int digits = 1;
  int64_t* sorted = nullptr;
  int64_t* spare = nullptr;
  // A row of counts for each tile, and one for their totals.
  int64_t* counts = nullptr;
  // How many entries are left; null if the ids have no gaps.
  int64_t* kept = nullptr;
  // Zeroed meanwhile, since a short sort leaves most of a GPU idle.
  void* cleared = nullptr;
  int64_t cleared_bytes = 0;
  // If set, an entry has its position's label in place of the position.
  const uint32_t* labels = nullptr;

  [[nodiscard]] FUSEGRAD_INLINE int bins() const { return 1 << digit_bits; }

  [[nodiscard]] FUSEGRAD_INLINE int64_t count_before(int digit) const {
    return digit > 0 && kept != nullptr ? *kept : ids.count;
  }

  [[nodiscard]] FUSEGRAD_INLINE int bin_of(int64_t entry, int digit) const {
    return static_cast<int>(entry >> (key_shift + digit * digit_bits)) & (bins() - 1);
  }

  // The buffers take turns, so that the last digit leaves the entries in `sorted`.
  [[nodiscard]] FUSEGRAD_INLINE int64_t* output_of(int digit) const {
    return (digits - digit) % 2 == 1 ? sorted : spare;
  }
};

// Sums each block of ids into a table of its own, without sorting.
struct SumPrivately {
  Ids ids;
  Rows grad;
  int width = 0;
  int64_t skipped_id = kNoKey;
  int64_t ids_per_block = 0;
  // On the GPU, where each thread has a column of the table to itself.
  int threads = 0;
  // [blocks, rows, width], of the accumulation type.
  void* partials = nullptr;

  [[nodiscard]] int64_t blocks() const { return ceil_div(ids.count, ids_per_block); }
};

// Of a row, times `scale`, with another row and with itself.
template <class Real>
struct Products {
  Real dot = 0;
  Real squares = 0;
  Real scale = 1;
};

// For a row whose squares overflow. That is rare, so one thread does it all.
template <class T, class Other>
FUSEGRAD_INLINE Products<Wide<T>> shrunk_products(const T* row, const Other* other, int64_t width) {
  using Real = Wide<T>;
  double dot = 0;
  double squares = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int64_t i = 0; i < width; ++i) {
    const double value = widen(row[i]) * kShrink<Real>;
    dot += value * widen(other[i]);
    squares += value * value;
  }
  return {static_cast<Real>(dot), static_cast<Real>(squares), kShrink<Real>};
}

// Each query's dot products with the rows that its `group` ids name. Either all of those are
// `kGap` or none is, and the results for those mean nothing. Only the first may be `kOwnRow`.
struct Dot {
  Rows queries;
  Rows table;
  // One for each query.
  Rows own_rows;
  Ids ids;
  int64_t group = 0;
  int64_t width = 0;
  int access = 1;
  double eps = 0;
  void* dots = nullptr;
  DType dots_dtype = DType::kFloat32;
  // Of the accumulation type. If set, the rows are normalised.
  void* scales = nullptr;

  template <class Real>
  struct Scaled {
    Real dot;
    Real scale;
  };

  // A gap or a bad id gives the table's first row.
  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE const T* row_of(int64_t id, int64_t query) const {
    if (ids.has_gaps && id == kOwnRow) return own_rows.at<T>(query);
    return table.at<T>(ids.allows(id) ? id : 0);
  }

  // `products` are those of the id at `position`.
  template <class T, class Real>
  [[nodiscard]] FUSEGRAD_INLINE Scaled<Real> scaled(int64_t position,
                                                    Products<Real> products) const {
    if (scales == nullptr) return {products.dot, 1};
    if (products.squares > kLargest<Real>) [[unlikely]] {
      const int64_t query = position / group;
      products = shrunk_products(row_of<T>(ids[position], query), queries.at<T>(query), width);
    }
    const Real norm =
        greater(square_root(products.squares), static_cast<Real>(eps) * products.scale);
    return {products.dot / norm, products.scale / norm};
  }

  template <class Real>
  FUSEGRAD_INLINE void record(int64_t position, Scaled<Real> result) const {
    if (scales != nullptr) static_cast<Real*>(scales)[position] = result.scale;
    store_as(dots_dtype, dots, position, result.dot);
  }
};

// Turns the gradients of the normalised rows into those of the rows, where they were written.
struct Unnormalize {
  Rows table;
  int64_t rows = 0;
  int64_t width = 0;
  int access = 1;
  double eps = 0;
  // Of the accumulation type. They may be `d_table` itself.
  Results sums;
  void* d_table = nullptr;
  // If set, the table's row for each of the sums, all of which were written.
  const int64_t* ids = nullptr;

  [[nodiscard]] FUSEGRAD_INLINE bool has_sum(int64_t row) const {
    return ids != nullptr || sums.written[row] != 0;
  }

  [[nodiscard]] FUSEGRAD_INLINE int64_t id_of(int64_t row) const {
    return ids != nullptr ? ids[row] : row;
  }

  // A row's gradient is (sum - along * row) * scale.
  template <class Real>
  struct Projection {
    Real along;
    Real scale;
  };

  template <class Real>
  [[nodiscard]] FUSEGRAD_INLINE Projection<Real> projection(Products<Real> products) const {
    const auto [dot, squares, scale] = products;
    const Real norm = square_root(squares);
    if (norm <= static_cast<Real>(eps) * scale) return {0, static_cast<Real>(1 / eps)};
    return {dot / squares * scale, scale / norm};
  }
};

// out = factor * values, of which the last two have the accumulation type. A zero stays zero.
struct Scale {
  const void* values = nullptr;
  const void* factor = nullptr;
  int64_t count = 0;
  void* out = nullptr;
  // If positive, each group of this many values has a factor of its own.
  int64_t group = 0;
};

namespace cpu {

void run(const Context& context, DType dtype, const Lookup& pass);
void run(const Context& context, DType dtype, const ClearUnwritten& pass);
void run(const Context& context, DType dtype, const Sort& pass);
void run(const Context& context, DType dtype, const SumPrivately& pass);
void run(const Context& context, DType dtype, const SumRuns& pass);
void run(const Context& context, DType dtype, const Dot& pass);
void run(const Context& context, DType dtype, const Unnormalize& pass);
void run(const Context& context, DType dtype, const Scale& pass);

// Takes the chunks, ids or rows [begin, end) of a pass. Built once per instruction set.
template <Isa kIsa, class Pass>
void run_range(DType dtype, const Pass& pass, int64_t begin, int64_t end);

}  // namespace cpu

namespace gpu {

void run(const Context& context, DType dtype, const MergeSlots& pass);
void run(const Context& context, DType dtype, const Lookup& pass);
void run(const Context& context, DType dtype, const ClearUnwritten& pass);
void run(const Context& context, DType dtype, const Sort& pass);
void run(const Context& context, DType dtype, const SumPrivately& pass);
void run(const Context& context, DType dtype, const SumRuns& pass);
void run(const Context& context, DType dtype, const Dot& pass);
void run(const Context& context, DType dtype, const Unnormalize& pass);
void run(const Context& context, DType dtype, const Scale& pass);

}  // namespace gpu

// `dtype` is that of the rows that the pass reads.
template <class Pass>
void run(const Context& context, DType dtype, const Pass& pass) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return gpu::run(context, dtype, pass);
  }
  cpu::run(context, dtype, pass);
}

}  // namespace fusegrad::embedding
