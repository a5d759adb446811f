// The parts of embedding_dot that the sampled softmax shares.
#pragma once

#include "fusegrad/embedding_dot.h"
#include "ops/embedding/call.h"

namespace fusegrad::embedding_dot {

// Errors name `op.indices` as `indices_name`.
EmbeddingDot::Outputs<TensorSpec> infer(const Check& check, const EmbeddingDot& op,
                                        const char* indices_name);

// Stages the queries and the table, and leaves the ids and the outputs to the caller.
embedding::Dot prepare(embedding::TableCall& call, const EmbeddingDot& op);

// The gradient of the dots is `d_out`, times `common` if that is given: a scalar, or a number for
// each query.
struct Incoming {
  const char* indices_name;
  const char* d_out_name;
  const TensorView& d_out;
  const TensorView& scales;
  const TensorView* common = nullptr;
  // If given, the queries' gradient but for `common`, in the accumulation dtype.
  const TensorView* query_slopes = nullptr;
  bool has_gaps = false;
  // If given, the rows that `kOwnRow` names.
  const TensorView* positive_rows = nullptr;
};

void backward(const Check& check, const Context& context, const EmbeddingDot& op,
              const Incoming& incoming, const EmbeddingDot::Gradients& gradients);

}  // namespace fusegrad::embedding_dot
