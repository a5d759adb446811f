// Dot products of queries with rows of a table, without a copy of those rows.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/embedding.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// dots[t, n] = queries[t] . e, where e = weight[indices[t, n]], over max(|e|, eps) if `normalize`.
struct EmbeddingDot {
  // [T, width] and [rows, width], of one dtype.
  TensorView queries;
  TensorView weight;
  // [T, N]; see embedding.h.
  TensorView indices;
  bool normalize = false;
  double eps = 1e-6;
  // This row is used as it is stored, and its gradient is zero.
  int64_t padding_idx = kNoPadding;
  // Gives `dots` the accumulation dtype instead of the queries'.
  bool wide = false;

  template <class Tensor>
  struct Outputs {
    Tensor dots;
    // 1 / max(|e|, eps), of the accumulation dtype. Of shape [0] unless `normalize`.
    Tensor scales;
  };

  // Each has its input's shape and dtype. One that is left out is not computed.
  struct Gradients {
    OptionalOutput d_queries{};
    OptionalOutput d_weight{};
    // In place of `d_weight`: its rows that were used.
    SparseOutput d_weight_rows{};

    [[nodiscard]] bool has_table() const { return d_weight || d_weight_rows; }
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
EmbeddingDot::Outputs<TensorSpec> infer(const EmbeddingDot& op);

void forward(const Context& context, const EmbeddingDot& op,
             const EmbeddingDot::Outputs<OutputView>& outputs);

// `d_out` has the queries' dtype or the accumulation dtype.
void backward(const Context& context, const EmbeddingDot& op, const TensorView& d_out,
              const TensorView& scales, const EmbeddingDot::Gradients& gradients);

}  // namespace fusegrad
