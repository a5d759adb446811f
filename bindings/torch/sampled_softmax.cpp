#include "fusegrad/sampled_softmax.h"

#include <tuple>

#include "call.h"

namespace fusegrad::bindings {
namespace {

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> sampled_softmax_forward(
    const Tensor& queries, const Tensor& weight, const Tensor& positives, const Tensor& negatives,
    const OptionalTensor& weights, double temperature, bool normalize, int64_t padding_idx,
    bool differentiates_queries, double eps, const OptionalTensor& positive_rows,
    const OptionalTensor& log_q, bool remove_hits, std::optional<double> hit_logit,
    int64_t reduction) {
  const TorchCall call("sampled_softmax_loss", queries);
  call.check()(!positive_rows && !log_q && remove_hits && !hit_logit && reduction == 1,
               "these options have no kernel");
  const SampledSoftmax op{call.view("queries", queries),
                          call.view("weight", weight),
                          call.view("positives", positives),
                          call.view("negatives", negatives),
                          call.view("weights", weights),
                          temperature,
                          normalize,
                          padding_idx,
                          differentiates_queries,
                          eps};
  const auto specs = infer(op);
  const Output loss = call.output(specs.loss);
  const Output candidates = call.output(specs.saved.candidates);
  const Output slopes = call.output(specs.saved.slopes);
  const Output scales = call.output(specs.saved.scales);
  const Output query_slopes = call.output(specs.saved.query_slopes);
  forward(call.context(), op,
          {loss.view, {candidates.view, slopes.view, scales.view, query_slopes.view}});
  return {loss.tensor, candidates.tensor, slopes.tensor, scales.tensor, query_slopes.tensor};
}

std::tuple<Tensor, Tensor> sampled_softmax_backward(const Tensor& d_loss, const Tensor& queries,
                                                    const Tensor& weight, const Tensor& candidates,
                                                    const Tensor& slopes, const Tensor& scales,
                                                    const Tensor& query_slopes, bool normalize,
                                                    int64_t padding_idx, int64_t wanted,
                                                    double eps, const OptionalTensor& positive_rows,
                                                    int64_t reduction) {
  const TorchCall call("sampled_softmax_loss", queries);
  call.check()(!positive_rows && reduction == 1, "these options have no kernel");
  const SampledSoftmax op{.queries = call.view("queries", queries),
                          .weight = call.view("weight", weight),
                          .normalize = normalize,
                          .padding_idx = padding_idx,
                          .eps = eps};
  const auto d_queries = call.output_if(wants(wanted, 0), op.queries);
  const auto d_weight = call.output_if(wants(wanted, 1), op.weight);
  backward(call.context(), op, call.view("d_loss", d_loss),
           {call.view("candidates", candidates), call.view("slopes", slopes),
            call.view("scales", scales), call.view("query_slopes", query_slopes)},
           {d_queries.view, d_weight.view});
  return {d_queries.tensor, d_weight.tensor};
}

}  // namespace

FUSEGRAD_REGISTER(sampled_softmax_forward)
FUSEGRAD_REGISTER(sampled_softmax_backward)

}  // namespace fusegrad::bindings
