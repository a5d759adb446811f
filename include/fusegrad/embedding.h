// Looking rows up in a table, and the table's gradient.
//
// Ids are int32 or int64. One outside the table throws on the CPU, and is a device assert on the
// GPU.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/sparse.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// A `padding_idx` that names no row.
inline constexpr int64_t kNoPadding = -1;

// out[..., :] = weight[indices[...], :]
struct Embedding {
  // [rows, width]
  TensorView weight;
  TensorView indices;
};

// Validates the arguments and gives the shape and dtype of the output. Reads no data.
TensorSpec infer(const Embedding& op);

void forward(const Context& context, const Embedding& op, const OutputView& out);

// d_weight[v, :] = the sum of the rows of `grad` whose id is v, in a fixed order, rounded once.
struct EmbeddingDenseBackward {
  // The shape of `indices`, then the width.
  TensorView grad;
  TensorView indices;
  int64_t num_weights = 0;
  // This row's gradient is zero.
  int64_t padding_idx = kNoPadding;
  // Gives the mean instead of the sum.
  bool scale_grad_by_freq = false;
};

TensorSpec infer(const EmbeddingDenseBackward& op);

void backward(const Context& context, const EmbeddingDenseBackward& op, const OutputView& d_weight);
// The same rows, but only those that `indices` names.
void backward(const Context& context, const EmbeddingDenseBackward& op,
              const SparseOutput& d_weight_rows);

}  // namespace fusegrad
