#include "fusegrad/embedding_bag.h"

#include <tuple>

#include "call.h"
#include "table_gradient.h"

namespace fusegrad::bindings {
namespace {

BagMode mode_of(const TorchCall& call, int64_t number) {
  call.check()(0 <= number && number <= static_cast<int64_t>(BagMode::kMax),
               "mode must be 0, 1 or 2, but is ", number);
  return static_cast<BagMode>(number);
}

BaggedIds bags_of(const TorchCall& call, const Tensor& indices, const OptionalTensor& offsets,
                  bool include_last_offset, int64_t padding_idx, bool has_gaps) {
  return {call.view("indices", indices), call.view("offsets", offsets), include_last_offset,
          padding_idx, has_gaps};
}

std::tuple<Tensor, Tensor, Tensor> embedding_bag_forward(
    const Tensor& weight, const Tensor& indices, const OptionalTensor& offsets,
    const OptionalTensor& per_sample_weights, int64_t mode, bool include_last_offset,
    int64_t padding_idx, bool scale_grad_by_freq, bool sparse, bool wide, bool has_gaps) {
  const TorchCall call("embedding_bag", weight);
  const EmbeddingBag op{call.view("weight", weight),
                        bags_of(call, indices, offsets, include_last_offset, padding_idx, has_gaps),
                        mode_of(call, mode),
                        call.view("per_sample_weights", per_sample_weights),
                        wide,
                        /*outputs_are_new=*/true};
  const auto specs = infer(op);
  call.check()(op.mode != BagMode::kMax || !(scale_grad_by_freq || sparse),
               "mode must be 'sum' or 'mean' with ",
               scale_grad_by_freq ? "scale_grad_by_freq" : "sparse", ", but is 'max'");
  const Output pooled = call.output(specs.pooled);
  const Output scales = call.output(specs.scales);
  const Output winners = call.output(specs.winners);
  forward(call.context(), op, {pooled.view, scales.view, winners.view});
  return {pooled.tensor, scales.tensor, winners.tensor};
}

Tensor embedding_bag_backward(const Tensor& d_out, const Tensor& indices,
                              const OptionalTensor& offsets,
                              const OptionalTensor& per_sample_weights, const Tensor& scales,
                              const Tensor& winners, int64_t num_weights, int64_t mode,
                              bool include_last_offset, int64_t padding_idx,
                              bool scale_grad_by_freq, bool sparse, bool has_gaps) {
  const TorchCall call("embedding_bag", d_out);
  const EmbeddingBagBackward op{
      call.view("d_out", d_out),
      bags_of(call, indices, offsets, include_last_offset, padding_idx, has_gaps),
      mode_of(call, mode),
      call.view("per_sample_weights", per_sample_weights),
      call.view("scales", scales),
      call.view("winners", winners),
      num_weights,
      scale_grad_by_freq};
  TableGradient d_weight(call, true, sparse, infer(op));
  if (const OptionalOutput dense = d_weight.dense()) {
    backward(call.context(), op, *dense);
  } else {
    backward(call.context(), op, d_weight.sparse());
  }
  return d_weight.tensor();
}

Tensor embedding_bag_weights_backward(const Tensor& weight, const Tensor& d_out,
                                      const Tensor& indices, const OptionalTensor& offsets,
                                      bool include_last_offset, int64_t padding_idx,
                                      bool /*scale_grad_by_freq*/, bool wide, bool has_gaps) {
  const TorchCall call("embedding_bag", weight);
  const SampleWeightsBackward op{
      call.view("d_out", d_out), call.view("weight", weight),
      bags_of(call, indices, offsets, include_last_offset, padding_idx, has_gaps), wide};
  const Output gradient = call.output(infer(op));
  backward(call.context(), op, gradient.view);
  return gradient.tensor;
}

}  // namespace

FUSEGRAD_REGISTER(embedding_bag_forward)
FUSEGRAD_REGISTER(embedding_bag_backward)
FUSEGRAD_REGISTER(embedding_bag_weights_backward)

}  // namespace fusegrad::bindings
