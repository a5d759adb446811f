// The loss's two forms, and what they share. All arguments have been validated.
#pragma once

#include "fusegrad/sampled_softmax.h"
#include "ops/embedding/call.h"
#include "ops/sampled_softmax/rule.h"

namespace fusegrad::sampled_softmax {

inline constexpr Check kCheck{"sampled_softmax_loss"};

inline bool shares_negatives(const SampledSoftmax& op) { return op.negatives.sizes.size() == 1; }

EmbeddingDot dots_of(const SampledSoftmax& op, const TensorView& ids);

// On the CPU, whether the query has weight 0.
bool is_ignored(const SampledSoftmax& op, const Rule& rule, int64_t query);

// Stages what the rule points to, but for the total weight.
Rule read_rule(embedding::TableCall& call, const SampledSoftmax& op);

// Has each query's share of the loss written somewhere, and makes the loss of them.
class Reducer {
 public:
  // Gives the rule its total weight.
  Reducer(const Context& context, Staging& staging, Reduction reduction, const OutputView& loss,
          Rule& rule);

  [[nodiscard]] void* losses() const { return losses_; }
  void finish() const;

 private:
  void add_all(const void* terms, void* total) const;

  const Context& context_;
  Reduction reduction_;
  DType wide_;
  int64_t queries_;
  void* loss_;
  void* losses_;
};

Upstream read_upstream(Staging& staging, const TensorView& d_loss);

void forward_own(const Context& context, const SampledSoftmax& op,
                 const SampledSoftmax::Outputs<OutputView>& outputs);
void backward_own(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
                  const SampledSoftmax::Saved<TensorView>& saved,
                  const EmbeddingDot::Gradients& gradients);

void forward_shared(const Context& context, const SampledSoftmax& op, const OutputView& loss,
                    const OutputView& summaries);
void backward_shared(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
                     const TensorView& summaries, const EmbeddingDot::Gradients& gradients);

}  // namespace fusegrad::sampled_softmax
