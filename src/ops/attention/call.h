// One call: stages its arguments, and hands them to its passes.
#pragma once

#include "core/staging.h"
#include "fusegrad/hstu_attention.h"
#include "ops/attention/sweep.h"

namespace fusegrad::attention {

inline constexpr Check kCheck{"hstu_attention"};

// B and N, of arguments that have the right ranks.
int64_t batch_of(const HstuAttention& op);
int64_t max_length_of(const HstuAttention& op);

// The arguments must have been validated, and must outlive it.
class AttentionCall {
 public:
  AttentionCall(const Context& context, const HstuAttention& op);

  void forward(const OutputView& out);
  void backward(const TensorView& d_out, const HstuAttention::Gradients& gradients);

 private:
  [[nodiscard]] Rows rows_at(const void* data, const TensorSpec& spec, const Dims& given) const;
  Rows read(const char* name, const TensorView& view);
  Rows write(const char* name, const OptionalOutput& view);
  void read_mask();
  void read_bias();
  TablePreparation::Copy read_table(const char* name, const TensorView& view, int64_t first,
                                    int64_t entries, Table& table);

  const Context& context_;
  const HstuAttention& op_;
  Staging staging_;
  Problem problem_;
  TablePreparation tables_;
  Rows q_;
  Side keys_;
};

}  // namespace fusegrad::attention
