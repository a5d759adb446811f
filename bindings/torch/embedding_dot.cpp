#include "fusegrad/embedding_dot.h"

#include <tuple>

#include "call.h"
#include "table_gradient.h"

namespace fusegrad::bindings {
namespace {

EmbeddingDot describe(const TorchCall& call, const Tensor& queries, const Tensor& weight,
                      const Tensor& indices, bool normalize, double eps, int64_t padding_idx) {
  return {call.view("queries", queries),
          call.view("weight", weight),
          call.view("indices", indices),
          normalize,
          eps,
          padding_idx};
}

std::tuple<Tensor, Tensor> embedding_dot_forward(const Tensor& queries, const Tensor& weight,
                                                 const Tensor& indices, bool normalize, double eps,
                                                 int64_t padding_idx, bool wide, bool /*sparse*/) {
  const TorchCall call("embedding_dot", queries);
  EmbeddingDot op = describe(call, queries, weight, indices, normalize, eps, padding_idx);
  op.wide = wide;
  const auto specs = infer(op);
  const Output dots = call.output(specs.dots);
  const Output scales = call.output(specs.scales);
  forward(call.context(), op, {dots.view, scales.view});
  return {dots.tensor, scales.tensor};
}

std::tuple<Tensor, Tensor> embedding_dot_backward(const Tensor& d_out, const Tensor& queries,
                                                  const Tensor& weight, const Tensor& indices,
                                                  const Tensor& scales, bool normalize, double eps,
                                                  int64_t padding_idx, int64_t wanted,
                                                  bool sparse) {
  const TorchCall call("embedding_dot", queries);
  const EmbeddingDot op = describe(call, queries, weight, indices, normalize, eps, padding_idx);
  const auto d_queries = call.output_if(wants(wanted, 0), op.queries);
  TableGradient d_weight(call, wants(wanted, 1), sparse, op.weight);
  backward(call.context(), op, call.view("d_out", d_out), call.view("scales", scales),
           {d_queries.view, d_weight.dense(), d_weight.sparse()});
  return {d_queries.tensor, d_weight.tensor()};
}

}  // namespace

FUSEGRAD_REGISTER(embedding_dot_forward)
FUSEGRAD_REGISTER(embedding_dot_backward)

}  // namespace fusegrad::bindings
