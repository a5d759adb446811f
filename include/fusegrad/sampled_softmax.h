// The cross-entropy of a positive row of a table against sampled negative rows.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "fusegrad/embedding_dot.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// The logits are those of `EmbeddingDot` over `temperature`. A negative that equals its positive
// is left out. The loss is the mean over the T queries.
struct SampledSoftmax {
  // [T, width] and [rows, width], of one dtype.
  TensorView queries;
  TensorView weight;
  // [T] and [T, N], of one dtype; see embedding.h.
  TensorView positives;
  TensorView negatives;
  // The mean's weights: [T], of the accumulation dtype. A query of weight 0 plays no part, whatever
  // it or its ids hold, and its gradient is zero.
  OptionalView weights{};
  double temperature = 1;
  bool normalize = false;
  // This row is used as it is stored, and its gradient is zero.
  int64_t padding_idx = kNoPadding;
  // Whether forward also takes the queries' gradient, which saves reading the rows again.
  bool differentiates_queries = false;
  // With `normalize`, the least length that a row is divided by.
  double eps = 1e-6;

  // What forward leaves for backward. The first three are [T, N + 1].
  template <class Tensor>
  struct Saved {
    // The positive, then the negatives; all -1 for a query of weight 0.
    Tensor candidates;
    // The loss's derivative by each candidate's dot product.
    Tensor slopes;
    // As `EmbeddingDot`'s.
    Tensor scales;
    // The loss's derivative by the queries, of the accumulation dtype; or of shape [0].
    Tensor query_slopes;
  };

  template <class Tensor>
  struct Outputs {
    // A scalar of the accumulation dtype; NaN without queries, or if all weigh 0.
    Tensor loss;
    Saved<Tensor> saved;
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
SampledSoftmax::Outputs<TensorSpec> infer(const SampledSoftmax& op);

void forward(const Context& context, const SampledSoftmax& op,
             const SampledSoftmax::Outputs<OutputView>& outputs);

// Of `op` it reads `queries`, `weight`, `normalize`, `padding_idx` and `eps`; `saved` has the rest.
void backward(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
              const SampledSoftmax::Saved<TensorView>& saved,
              const EmbeddingDot::Gradients& gradients);

}  // namespace fusegrad
