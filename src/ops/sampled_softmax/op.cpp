#include "fusegrad/norm.h"
#include "ops/embedding_dot/steps.h"
#include "ops/sampled_softmax/shared.h"
#include "ops/sampled_softmax/softmax.h"
#include "ops/sampled_softmax/steps.h"

namespace fusegrad {
namespace {

using sampled_softmax::kCheck;
using sampled_softmax::shares_negatives;

// Checks what even the positive rows' gradient reads.
TensorSpec infer_loss(const SampledSoftmax& op) {
  kCheck.floating("queries", op.queries);
  kCheck.rank("queries", op.queries, 2);
  if (op.positive_rows) kCheck.matches("positive_rows", *op.positive_rows, op.queries);
  kCheck.eps(op.eps);
  return {accumulation_dtype(op.queries.dtype),
          op.reduction == Reduction::kNone ? Dims{op.queries.sizes[0]} : Dims{}};
}

void take_rows_gradient(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
                        const TensorView& slopes, const OutputView& d_rows) {
  const int64_t queries = op.queries.sizes[0];
  const int64_t width = op.queries.sizes[1];
  embedding::TableCall call(kCheck, context, op.queries.dtype, width);
  const sampled_softmax::RowsGradient pass{
      .queries = call.read_rows("queries", op.queries),
      .rows = call.read_rows("positive_rows", *op.positive_rows),
      .count = queries,
      .width = width,
      .scaling = {op.normalize, op.eps},
      .d_loss = sampled_softmax::read_upstream(call.staging, d_loss),
      .slopes = call.staging.read_contiguous("slopes", slopes),
      .slopes_each = slopes.sizes[1],
      .d_rows = call.staging.write_contiguous("d_positive_rows", d_rows)};
  run_teams(context, op.queries.dtype, pass, queries, sampled_softmax::in_a_warp(width));
  call.staging.deliver();
}

}  // namespace

SampledSoftmax::Outputs<TensorSpec> infer(const SampledSoftmax& op) {
  const TensorSpec loss = infer_loss(op);
  const int64_t queries = op.queries.sizes[0];
  const DType wide = loss.dtype;
  const DType ids = op.negatives.dtype;
  const bool shares = shares_negatives(op);
  const TensorView each_its_own =
      shares ? TensorView{nullptr, {ids, {queries, op.negatives.sizes[0]}}} : op.negatives;
  embedding_dot::infer(kCheck, sampled_softmax::dots_of(op, each_its_own), "negatives");
  kCheck.matches("positives", op.positives, {ids, {queries}});
  if (op.weights) kCheck.matches("weights", *op.weights, {wide, {queries}});
  if (op.log_q) kCheck.matches("log_q", *op.log_q, {wide, {op.weight.sizes[0]}});
  kCheck(op.temperature > 0, "temperature must be positive, but is ", op.temperature);
  kCheck(op.hit_logit <= kLargest<double>, "hit_logit must be finite or -inf, but is ",
         op.hit_logit);
  if (shares) {
    kCheck(!op.hits && !op.candidate_log_q,
           "hits and candidate_log_q must be absent with shared negatives");
    const DType narrow = op.product_dtype.value_or(DType::kFloat16);
    kCheck.dtype("product_dtype", {narrow}, DType::kFloat16, DType::kBFloat16);
    const Dims summaries{queries, sampled_softmax::kSummarySize};
    return {loss, {{ids, {0}}, {wide, summaries}, {wide, {0}}, {wide, {0}}}};
  }
  const Dims sizes{queries, op.negatives.sizes[1] + 1};
  if (op.hits) kCheck.matches("hits", *op.hits, {DType::kUInt8, op.negatives.sizes});
  if (op.candidate_log_q) kCheck.matches("candidate_log_q", *op.candidate_log_q, {wide, sizes});
  return {loss,
          {{ids, sizes},
           {wide, sizes},
           {wide, op.normalize ? sizes : Dims{0}},
           {wide, op.differentiates_queries ? op.queries.sizes : Dims{0}}}};
}

void forward(const Context& context, const SampledSoftmax& op,
             const SampledSoftmax::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  const auto& [candidates, slopes, scales, query_slopes] = outputs.saved;
  kCheck.matches("loss", outputs.loss, specs.loss);
  kCheck.matches("slopes", slopes, specs.saved.slopes);
  if (shares_negatives(op))
    return sampled_softmax::forward_shared(context, op, outputs.loss, slopes);
  kCheck.matches("candidates", candidates, specs.saved.candidates);
  kCheck.matches("scales", scales, specs.saved.scales);
  kCheck.matches("query_slopes", query_slopes, specs.saved.query_slopes);
  sampled_softmax::forward_own(context, op, outputs);
}

void backward(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
              const SampledSoftmax::Saved<TensorView>& saved,
              const EmbeddingDot::Gradients& gradients, const OptionalOutput& d_positive_rows) {
  kCheck.matches("d_loss", d_loss, infer_loss(op));
  if (d_positive_rows) {
    kCheck(op.positive_rows.has_value(), "d_positive_rows must be absent without positive_rows");
    kCheck.matches("d_positive_rows", *d_positive_rows, op.queries);
    kCheck.rank("slopes", saved.slopes, 2);
    const Dims sizes{op.queries.sizes[0], greater<int64_t>(saved.slopes.sizes[1], 1)};
    kCheck.matches("slopes", saved.slopes, {d_loss.dtype, sizes});
  }
  if (shares_negatives(op)) {
    kCheck.matches("slopes", saved.slopes, infer(op).saved.slopes);
    sampled_softmax::backward_shared(context, op, d_loss, saved.slopes, gradients);
  } else if (gradients.d_queries || gradients.has_table() || !d_positive_rows) {
    sampled_softmax::backward_own(context, op, d_loss, saved, gradients);
  }
  if (d_positive_rows) take_rows_gradient(context, op, d_loss, saved.slopes, *d_positive_rows);
}

}  // namespace fusegrad
