// The three products of a chunk.
#pragma once

#include <cstdint>

#include "ops/linear_cross_entropy/hopper/products.h"
#include "ops/linear_cross_entropy/passes.h"
#include "ops/linear_cross_entropy/plan.h"

namespace fusegrad::cross_entropy {

struct Chunk {
  // The place of its first row.
  int64_t first;
  // Positive. On a GPU only the first `*count - first` of them count, which may be none. The
  // others are zeros in `x` and, as far as the products read them, in the slopes.
  int64_t rows;
  const int32_t* count;
  // [rows, padded_width] and [rows, classes], of the plan's dtype. On a GPU, rows are aligned to
  // 16 bytes, here and in the head.
  Matrix x;
  Matrix dots;
  // Of the memory that `dots` begins. The gradients may overwrite the rows that do not count.
  void* end;
};

// Both gradients are contiguous, and have the accumulation type.
class Products {
 public:
  // `head` is [classes, padded_width]. The other arguments must outlive this object.
  Products(const Context& context, const Gemm& gemm, const Problem& problem, const Plan& plan,
           const Matrix& head);

  // The memory that the largest chunk's `dots` should begin.
  [[nodiscard]] int64_t bytes_for_dots(bool differentiates) const;

  // dots = x @ head^T
  void make_dots(const Chunk& chunk) const;
  // d_x = slopes @ head. It need not write the rows that do not count.
  void differentiate_input(const Chunk& chunk, const Matrix& d_x) const;
  // d_head = slopes^T @ x for the first chunk, and += for the later ones
  void differentiate_head(const Chunk& chunk, const Matrix& d_head) const;

 private:
  [[nodiscard]] hopper::Chunk for_tiles(const Chunk& chunk) const;
  // Calls `multiply_part(first, classes)` for each range of classes that BLAS takes by itself.
  template <class Multiply>
  void for_each_part(Multiply multiply_part) const;
  // Into a contiguous result, with the sum cut into at most `splits` parts.
  void multiply(const GemmCall& whole, int64_t splits) const;

  const Context& context_;
  Gemm gemm_;
  const Problem& problem_;
  const Plan& plan_;
  Matrix head_;
};

}  // namespace fusegrad::cross_entropy
