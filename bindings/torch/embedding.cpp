#include "fusegrad/embedding.h"

#include "call.h"
#include "table_gradient.h"

namespace fusegrad::bindings {
namespace {

Tensor embedding_forward(const Tensor& weight, const Tensor& indices, int64_t padding_idx,
                         bool /*scale_grad_by_freq*/, bool /*sparse*/) {
  const TorchCall call("embedding", weight);
  const Embedding op{call.view("weight", weight), call.view("indices", indices)};
  const TensorSpec spec = infer(op);
  call.check().padding_idx(padding_idx, op.weight.sizes[0]);
  const Output out = call.output(spec);
  forward(call.context(), op, out.view);
  return out.tensor;
}

Tensor embedding_dense_backward(const Tensor& grad, const Tensor& indices, int64_t num_weights,
                                int64_t padding_idx, bool scale_grad_by_freq) {
  const TorchCall call("embedding_dense_backward", grad);
  const EmbeddingDenseBackward op{call.view("grad", grad), call.view("indices", indices),
                                  num_weights, padding_idx, scale_grad_by_freq};
  const Output d_weight = call.output(infer(op));
  backward(call.context(), op, d_weight.view);
  return d_weight.tensor;
}

Tensor embedding_sparse_backward(const Tensor& grad, const Tensor& indices, int64_t num_weights,
                                 int64_t padding_idx, bool scale_grad_by_freq) {
  const TorchCall call("embedding_dense_backward", grad);
  const EmbeddingDenseBackward op{call.view("grad", grad), call.view("indices", indices),
                                  num_weights, padding_idx, scale_grad_by_freq};
  TableGradient d_weight(call, true, true, infer(op));
  backward(call.context(), op, d_weight.sparse());
  return d_weight.tensor();
}

}  // namespace

FUSEGRAD_REGISTER(embedding_forward)
FUSEGRAD_REGISTER(embedding_dense_backward)
FUSEGRAD_REGISTER(embedding_sparse_backward)

}  // namespace fusegrad::bindings
