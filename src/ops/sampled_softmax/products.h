// The matrix products of the loss against shared negatives.
//
// They are our own, and not a BLAS's, because only the device knows how many queries count, and
// because the logits then never reach memory. All factors lie in workspace, with sides that are
// padded with zeros to multiples of `kPadding`.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "fusegrad/context.h"
#include "ops/sampled_softmax/rule.h"

namespace fusegrad::sampled_softmax {

inline constexpr int64_t kPadding = 8;

// Some of the slots that the queries are dealt into, those that count first and in their order.
struct Chunk {
  int64_t first = 0;
  int64_t size = 0;
  // Each slot's query, and how many count; both null if all do.
  const int64_t* order = nullptr;
  const int64_t* counted = nullptr;

  [[nodiscard]] FUSEGRAD_INLINE int64_t live() const {
    return counted == nullptr ? size : lesser(greater<int64_t>(*counted - first, 0), size);
  }

  [[nodiscard]] FUSEGRAD_INLINE int64_t query(int64_t slot) const {
    return order == nullptr ? first + slot : order[first + slot];
  }
};

// A negative's score is its packed row's dot product times `scale`, less `shift`.
template <class Real>
struct alignas(16) Negative {
  int64_t id;
  Real scale;
  Real shift;
};

// The last two serve backward: a negative's slope is `factor` times its odds against `top`.
template <class Real>
struct alignas(16) Query {
  int64_t positive;
  Real top;
  Real factor;
};

// Of a query's scores in a stretch of columns: the greatest, and the sum of their odds against it.
template <class Real>
struct alignas(2 * sizeof(Real)) Part {
  Real top;
  Real odds;
};

// What the odds are taken against, if `top` is the greatest score. All may be -inf.
template <class Real>
FUSEGRAD_INLINE Real base_of(Real top) {
  return top == kNoScore<Real> ? 0 : top;
}

enum class Form : uint8_t {
  // Queries times negatives, which give `parts` or, if that is null, `slopes`.
  kScores,
  // The slopes times the negatives, and the transposed slopes times the queries.
  kOfQueries,
  kOfNegatives,
};

// The side of a task's tile of the result.
FUSEGRAD_INLINE constexpr int tile_side(int element_bytes) { return element_bytes == 8 ? 64 : 128; }

// How many columns make a `Part`.
constexpr int part_columns(Device device, int element_bytes) {
  return tile_side(element_bytes) / (device == Device::kCuda ? 4 : 1);
}

struct Product {
  Form form = Form::kScores;
  Rule rule;
  Chunk chunk;
  int64_t negatives = 0;
  // The padded sizes.
  int64_t columns = 0;
  int64_t width = 0;
  // [chunk.size, width], [columns, width] and [chunk.size, columns]. They have `dtype`, which on
  // the CPU is the accumulation dtype.
  void* query_rows = nullptr;
  void* negative_rows = nullptr;
  void* slopes = nullptr;
  DType dtype = DType::kFloat32;
  // Whether float32 ones are rounded to TF32.
  bool is_tf32 = false;
  // A `Query` for each slot, and a `Negative` for each column.
  void* query_facts = nullptr;
  void* negative_facts = nullptr;
  // [chunk.size, parts_each]
  void* parts = nullptr;
  int64_t parts_each = 0;
  // [splits, rows(), width], of the accumulation type. Each split takes a share of the terms.
  // Those of the negatives add up over the chunks.
  void* sums = nullptr;
  int64_t splits = 1;

  [[nodiscard]] FUSEGRAD_INLINE int64_t rows() const {
    return form == Form::kOfNegatives ? columns : chunk.size;
  }

  [[nodiscard]] FUSEGRAD_INLINE int64_t across() const {
    return form == Form::kScores ? columns : width;
  }

  [[nodiscard]] int64_t tiles(int side) const {
    return ceil_div<int64_t>(rows(), side) * ceil_div<int64_t>(across(), side);
  }

  // A task takes the terms [begin, end) of the tile at `row` and `column`. Rows from `rows` on
  // belong to no query that counts.
  struct Task {
    int64_t row;
    int64_t column;
    int64_t rows;
    int64_t begin;
    int64_t end;
    int64_t split;
    bool adds;

    [[nodiscard]] FUSEGRAD_INLINE bool is_idle() const {
      return row >= rows || (adds && begin >= end);
    }
  };

  // Tasks that read the same slopes are adjacent.
  [[nodiscard]] FUSEGRAD_INLINE Task task(uint32_t index, int side) const {
    constexpr int64_t kDeepest = 64;
    const auto wide = static_cast<uint32_t>(ceil_div<int64_t>(across(), side));
    const auto shares = static_cast<uint32_t>(splits);
    const bool sums_queries = form == Form::kOfNegatives;
    const int64_t live = chunk.live();
    const int64_t terms = sums_queries ? live : form == Form::kScores ? width : columns;
    const int64_t share = round_up(ceil_div(terms, splits), kDeepest);
    const int64_t split = index / wide % shares;
    return {int64_t{index / wide / shares} * side, int64_t{index % wide} * side,
            sums_queries ? columns : live,         split * share,
            lesser((split + 1) * share, terms),    split,
            sums_queries && chunk.first > 0};
  }
};

// Rounds to nearest, where the tensor cores would cut the low bits off.
template <class Real>
FUSEGRAD_INLINE Real rounded_to_tf32(Real value) {
  if constexpr (sizeof(Real) == 8) {
    return value;
  } else {
    const auto bits = bit_cast<uint32_t>(value);
    return bit_cast<float>(value != value ? 0x7FC00000U : (bits + 0x1000) & ~0x1FFFU);
  }
}

namespace cpu {
// Built once per instruction set.
template <Isa kIsa>
void run_task(const Product& product, int64_t index);
}  // namespace cpu

namespace gpu {
void run(const Context& context, const Product& product);
}  // namespace gpu

}  // namespace fusegrad::sampled_softmax
