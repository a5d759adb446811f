// The cross-entropy of a positive row of a table against sampled negative rows.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>

#include "fusegrad/context.h"
#include "fusegrad/embedding_dot.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// Of the queries' losses times their weights. The mean divides by the sum of the weights.
enum class Reduction : uint8_t { kNone, kMean, kSum };

// The logits are those of `EmbeddingDot` over `temperature`, less `log_q`.
struct SampledSoftmax {
  // [T, width] and [rows, width], of one dtype.
  TensorView queries;
  TensorView weight;
  // [T], and [T, N] or a shared [N], of one dtype; see embedding.h.
  TensorView positives;
  TensorView negatives;
  // [T], of the accumulation dtype. A query of weight 0 plays no part, whatever it or its ids hold,
  // and its gradient is zero.
  OptionalView weights{};
  double temperature = 1;
  bool normalize = false;
  // This row is used as it is stored, and its gradient is zero.
  int64_t padding_idx = kNoPadding;
  // Whether forward also takes the queries' gradient, which saves reading the rows again. It has no
  // effect with shared negatives.
  bool differentiates_queries = false;
  // With `normalize`, the least length that a row is divided by.
  double eps = 1e-6;
  // Like `queries`. They stand in for the positives' rows, and `positives` then need to lie in the
  // table only for `log_q`.
  OptionalView positive_rows{};
  // [rows], of the accumulation dtype.
  OptionalView log_q{};
  // Whether a hit, a negative that equals its positive, has `hit_logit` in place of its own.
  bool remove_hits = true;
  double hit_logit = -std::numeric_limits<double>::infinity();
  Reduction reduction = Reduction::kMean;
  // Neither goes with shared negatives. The first is uint8 [T, N], and says which are the hits. The
  // second is subtracted as `log_q` is, but is [T, N + 1].
  OptionalView hits{};
  OptionalView candidate_log_q{};
  // Whether a GPU may multiply float32 queries and shared negatives as TF32.
  bool allows_tf32 = false;
  // If set, it rounds them to this dtype instead, as autocast would: float16 or bfloat16.
  std::optional<DType> product_dtype{};

  // What forward leaves for backward. The first three are [T, N + 1]. With shared negatives
  // `slopes` is a summary of shape [T, 3], and the others have shape [0] and are not used.
  template <class Tensor>
  struct Saved {
    // The positive, or -2 for a positive row, then the negatives; all -1 for a query of weight 0.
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
    // A scalar, or [T] without a reduction, of the accumulation dtype. A mean is NaN without
    // queries, or if all weigh 0.
    Tensor loss;
    Saved<Tensor> saved;
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
SampledSoftmax::Outputs<TensorSpec> infer(const SampledSoftmax& op);

void forward(const Context& context, const SampledSoftmax& op,
             const SampledSoftmax::Outputs<OutputView>& outputs);

// With shared negatives it reads all of `op`. Otherwise `saved` has the ids, and it reads only
// `queries`, `weight`, `positive_rows`, `normalize`, `padding_idx`, `eps` and `reduction`. For
// `d_positive_rows` alone it needs no `weight`, and of `saved` only `slopes`.
void backward(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
              const SampledSoftmax::Saved<TensorView>& saved,
              const EmbeddingDot::Gradients& gradients, const OptionalOutput& d_positive_rows = {});

}  // namespace fusegrad
