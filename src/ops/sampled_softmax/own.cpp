// The loss against each query's own negatives.
#include <algorithm>

#include "fusegrad/norm.h"
#include "ops/embedding_dot/steps.h"
#include "ops/sampled_softmax/softmax.h"
#include "ops/sampled_softmax/steps.h"

namespace fusegrad::sampled_softmax {
namespace {

// Returns whether it could.
bool attend(const Context& context, DType dtype, const Attend& pass) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda && gpu::can_attend(dtype, pass.dot)) {
      gpu::run(context, dtype, pass);
      return true;
    }
  }
  return false;
}

}  // namespace

EmbeddingDot dots_of(const SampledSoftmax& op, const TensorView& ids) {
  return {.queries = op.queries,
          .weight = op.weight,
          .indices = ids,
          .normalize = op.normalize,
          .eps = op.eps,
          .padding_idx = op.padding_idx,
          .wide = true};
}

void forward_own(const Context& context, const SampledSoftmax& op,
                 const SampledSoftmax::Outputs<OutputView>& outputs) {
  const auto& [candidates, slopes, scales, query_slopes] = outputs.saved;
  const DType dtype = op.queries.dtype;
  const DType wide = accumulation_dtype(dtype);
  const int64_t queries = candidates.sizes[0];
  const int64_t group = candidates.sizes[1];

  const EmbeddingDot dots = dots_of(op, op.negatives);
  embedding::TableCall call(kCheck, context, dtype, op.queries.sizes[1]);
  Staging& staging = call.staging;
  embedding::Dot dot = embedding_dot::prepare(call, dots);
  if (op.positive_rows) dot.own_rows = call.read_rows("positive_rows", *op.positive_rows);
  Softmax softmax{.rule = read_rule(call, op),
                  .group = group,
                  .is_plain = !op.log_q && !op.hits && !op.candidate_log_q};
  if (op.hits)
    softmax.hits = static_cast<const uint8_t*>(staging.read_contiguous("hits", *op.hits));
  if (op.candidate_log_q) {
    softmax.candidate_log_q = staging.read_contiguous("candidate_log_q", *op.candidate_log_q);
  }
  const embedding::Ids negatives =
      call.read_ids("negatives", op.negatives, op.weight.sizes[0], false,
                    [&](int64_t at) { return is_ignored(op, softmax.rule, at / (group - 1)); });
  const Reducer reducer(context, staging, op.reduction, outputs.loss, softmax.rule);
  if (queries == 0) {
    reducer.finish();
    return staging.deliver();
  }

  const ListCandidates list{.rule = softmax.rule,
                            .negatives = negatives,
                            .group = group,
                            .has_own_rows = op.positive_rows.has_value(),
                            .candidates = staging.write_contiguous("candidates", candidates)};
  dot.ids = {list.candidates, queries * group, negatives.limit, negatives.is_int64, true};
  dot.group = group;
  dot.dots = staging.write_contiguous("slopes", slopes);
  dot.dots_dtype = wide;
  if (op.normalize) dot.scales = staging.write_contiguous("scales", scales);
  void* of_queries =
      query_slopes.numel() > 0 ? staging.write_contiguous("query_slopes", query_slopes) : nullptr;
  const uint64_t address_bits =
      dot.own_rows.address_bits() | embedding::address_bits_as(dtype, wide, of_queries);
  dot.access = std::min(dot.access, embedding::access_for(dtype, dot.width, address_bits, {}));
  softmax.candidates = dot.ids;
  softmax.slopes = dot.dots;
  softmax.losses = reducer.losses();
  softmax.scales = dot.scales;

  run_teams(context, wide, list, queries, group);
  const bool attended = of_queries != nullptr &&
                        attend(context, dtype, {dot, softmax, static_cast<float*>(of_queries)});
  if (!attended) call.run(dot);
  run_teams(context, wide, softmax, queries, group);
  reducer.finish();
  if (of_queries != nullptr && !attended) {
    call.sum_into_bags(dot.ids, dot.table, dot.own_rows, {dot.dots, wide, dot.scales}, queries,
                       of_queries, wide);
  }
  staging.deliver();
}

void backward_own(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
                  const SampledSoftmax::Saved<TensorView>& saved,
                  const EmbeddingDot::Gradients& gradients) {
  const bool known = saved.query_slopes.sizes != Dims{0};
  if (known) kCheck.matches("query_slopes", saved.query_slopes, {d_loss.dtype, op.queries.sizes});
  embedding_dot::backward(kCheck, context, dots_of(op, saved.candidates),
                          {"candidates", "slopes", saved.slopes, saved.scales, &d_loss,
                           known ? &saved.query_slopes : nullptr, true,
                           op.positive_rows ? &*op.positive_rows : nullptr},
                          gradients);
}

}  // namespace fusegrad::sampled_softmax
