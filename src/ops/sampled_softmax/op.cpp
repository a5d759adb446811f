#include <algorithm>

#include "core/copy.h"
#include "core/sum.h"
#include "fusegrad/norm.h"
#include "fusegrad/sampled_softmax.h"
#include "ops/embedding_dot/steps.h"
#include "ops/sampled_softmax/softmax.h"

namespace fusegrad {
namespace {

using sampled_softmax::ListCandidates;
using sampled_softmax::Softmax;

constexpr Check kCheck{"sampled_softmax_loss"};

EmbeddingDot dots_of(const SampledSoftmax& op, const TensorView& ids) {
  return {.queries = op.queries,
          .weight = op.weight,
          .indices = ids,
          .normalize = op.normalize,
          .eps = op.eps,
          .padding_idx = op.padding_idx,
          .wide = true};
}

struct OneThread {
  static constexpr int lane = 0;
  static constexpr int lanes = 1;

  static auto max(auto value) { return value; }
  static double sum(double value) { return value; }
};

template <class Pass>
void run(const Context& context, DType wide, const Pass& pass, int64_t queries) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return sampled_softmax::gpu::run(context, wide, pass);
  }
  const auto step = ceil_div<int64_t>(8192, pass.group);
  for_each_range(context, queries, step, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      wide == DType::kFloat64 ? pass.template take<double>(i, OneThread{})
                              : pass.template take<float>(i, OneThread{});
    }
  });
}

// Returns whether it could.
bool attend(const Context& context, DType dtype, const sampled_softmax::Attend& pass) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda && sampled_softmax::gpu::can_attend(dtype, pass.dot)) {
      sampled_softmax::gpu::run(context, dtype, pass);
      return true;
    }
  }
  return false;
}

void add_all(const Context& context, DType wide, const void* terms, int64_t count, void* total) {
  const StridedSum sum{terms, total, wide, 1, 1, count, 1};
  add_up(context, {&sum, 1});
}

}  // namespace

SampledSoftmax::Outputs<TensorSpec> infer(const SampledSoftmax& op) {
  embedding_dot::infer(kCheck, dots_of(op, op.negatives), "negatives");
  const int64_t queries = op.queries.sizes[0];
  const DType wide = accumulation_dtype(op.queries.dtype);
  kCheck.matches("positives", op.positives, {op.negatives.dtype, {queries}});
  if (op.weights) kCheck.matches("weights", *op.weights, {wide, {queries}});
  kCheck(op.temperature > 0, "temperature must be positive, but is ", op.temperature);
  const Dims sizes{queries, op.negatives.sizes[1] + 1};
  return {{wide, {}},
          {{op.negatives.dtype, sizes},
           {wide, sizes},
           {wide, op.normalize ? sizes : Dims{0}},
           {wide, op.differentiates_queries ? op.queries.sizes : Dims{0}}}};
}

void forward(const Context& context, const SampledSoftmax& op,
             const SampledSoftmax::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  const auto& [candidates, slopes, scales, query_slopes] = outputs.saved;
  kCheck.matches("loss", outputs.loss, specs.loss);
  kCheck.matches("candidates", candidates, specs.saved.candidates);
  kCheck.matches("slopes", slopes, specs.saved.slopes);
  kCheck.matches("scales", scales, specs.saved.scales);
  kCheck.matches("query_slopes", query_slopes, specs.saved.query_slopes);
  const DType dtype = op.queries.dtype;
  const DType wide = specs.loss.dtype;
  const int64_t queries = candidates.sizes[0];
  const int64_t group = candidates.sizes[1];

  const EmbeddingDot dots = dots_of(op, op.negatives);
  embedding::TableCall call(kCheck, context, op.queries.dtype, op.queries.sizes[1]);
  Staging& staging = call.staging;
  embedding::Dot dot = embedding_dot::prepare(call, dots);
  const void* weights = op.weights ? staging.read_contiguous("weights", *op.weights) : nullptr;
  ListCandidates list{.group = group, .weights = weights};
  const auto read_ids = [&](const char* name, const TensorView& ids, int64_t of_each_query) {
    return call.read_ids(name, ids, op.weight.sizes[0], false, [&](int64_t position) {
      const int64_t query = position / of_each_query;
      return wide == DType::kFloat64 ? list.ignores<double>(query) : list.ignores<float>(query);
    });
  };
  list.positives = read_ids("positives", op.positives, 1);
  list.negatives = read_ids("negatives", op.negatives, group - 1);
  void* loss = staging.write_contiguous("loss", outputs.loss);
  if (queries == 0) {
    // Bytes of all ones are a NaN.
    fill_bytes(context, loss, size_of(wide), 0xFF);
    return staging.deliver();
  }

  list.candidates = staging.write_contiguous("candidates", candidates);
  dot.ids = {list.candidates, queries * group, list.positives.limit, list.positives.is_int64, true};
  dot.group = group;
  dot.dots = staging.write_contiguous("slopes", slopes);
  dot.dots_dtype = wide;
  if (op.normalize) dot.scales = staging.write_contiguous("scales", scales);
  void* of_queries =
      query_slopes.numel() > 0 ? staging.write_contiguous("query_slopes", query_slopes) : nullptr;
  dot.access = std::min(
      dot.access, embedding::access_for(dtype, dot.width,
                                        embedding::address_bits_as(dtype, wide, of_queries), {}));
  run(context, wide, list, queries);
  // Each query's share of the loss, then the sum of the weights.
  auto* losses = static_cast<char*>(staging.allocate((queries + 1) * size_of(wide)));
  void* total_weight = losses + queries * size_of(wide);
  if (weights != nullptr) add_all(context, wide, weights, queries, total_weight);
  const Softmax softmax{dot.ids,      queries,  group,  1 / op.temperature, weights,
                        total_weight, dot.dots, losses, dot.scales};
  const bool attended = of_queries != nullptr &&
                        attend(context, dtype, {dot, softmax, static_cast<float*>(of_queries)});
  if (!attended) call.run(dot);
  run(context, wide, softmax, queries);
  add_all(context, wide, losses, queries, loss);
  if (of_queries != nullptr && !attended) {
    call.sum_into_bags(dot.ids, dot.table, {dot.dots, wide, dot.scales}, queries, of_queries, wide);
  }
  staging.deliver();
}

void backward(const Context& context, const SampledSoftmax& op, const TensorView& d_loss,
              const SampledSoftmax::Saved<TensorView>& saved,
              const EmbeddingDot::Gradients& gradients) {
  kCheck.floating("queries", op.queries);
  const DType wide = accumulation_dtype(op.queries.dtype);
  kCheck.matches("d_loss", d_loss, {wide, {}});
  const bool known = saved.query_slopes.sizes != Dims{0};
  if (known) kCheck.matches("query_slopes", saved.query_slopes, {wide, op.queries.sizes});
  embedding_dot::backward(kCheck, context, dots_of(op, saved.candidates),
                          {"candidates", "slopes", saved.slopes, saved.scales, &d_loss,
                           known ? &saved.query_slopes : nullptr, true},
                          gradients);
}

}  // namespace fusegrad
