#include "fusegrad/embedding.h"
#include "ops/embedding/call.h"

namespace fusegrad {
namespace {

constexpr Check kLookupCheck{"embedding"};
constexpr Check kBackwardCheck{"embedding_dense_backward"};

Dims with_width(Dims sizes, int64_t width) {
  sizes.push_back(width);
  return sizes;
}

embedding::TableSum read_sum(embedding::TableCall& call, const EmbeddingDenseBackward& op) {
  return {.ids = call.read_ids("indices", op.indices, op.num_weights),
          .rows = call.read_rows("grad", op.grad),
          .padding_idx = op.padding_idx,
          .divides_by_count = op.scale_grad_by_freq};
}

}  // namespace

TensorSpec infer(const Embedding& op) {
  kLookupCheck.floating("weight", op.weight);
  kLookupCheck.rank("weight", op.weight, 2);
  kLookupCheck.integral("indices", op.indices);
  return {op.weight.dtype, with_width(op.indices.sizes, op.weight.sizes[1])};
}

void forward(const Context& context, const Embedding& op, const OutputView& out) {
  kLookupCheck.matches("out", out, infer(op));
  const TensorView& weight = op.weight;
  embedding::TableCall call(kLookupCheck, context, weight.dtype, weight.sizes[1]);
  const embedding::Lookup pass{.ids = call.read_ids("indices", op.indices, weight.sizes[0]),
                               .table = {call.staging.read("weight", weight, true),
                                         weight.strides[0] * size_of(weight.dtype)},
                               .column_stride = weight.sizes[1] > 1 ? weight.strides[1] : 1,
                               .width = weight.sizes[1],
                               .out = call.staging.write_contiguous("out", out)};
  if (out.numel() > 0) call.run(pass);
  call.staging.deliver();
}

TensorSpec infer(const EmbeddingDenseBackward& op) {
  kBackwardCheck.floating("grad", op.grad);
  kBackwardCheck.integral("indices", op.indices);
  kBackwardCheck.rank("grad", op.grad, op.indices.sizes.size() + 1);
  kBackwardCheck.shape("grad", op.grad, with_width(op.indices.sizes, op.grad.sizes.back()));
  kBackwardCheck(op.num_weights >= 0, "num_weights must not be negative, but is ", op.num_weights);
  int64_t bytes = 0;
  kBackwardCheck(!__builtin_mul_overflow(op.num_weights,
                                         op.grad.sizes.back() * size_of(op.grad.dtype), &bytes),
                 "num_weights must give a table of under 2^63 bytes, but is ", op.num_weights);
  kBackwardCheck.padding_idx(op.padding_idx, op.num_weights);
  return {op.grad.dtype, {op.num_weights, op.grad.sizes.back()}};
}

void backward(const Context& context, const EmbeddingDenseBackward& op,
              const OutputView& d_weight) {
  kBackwardCheck.matches("d_weight", d_weight, infer(op));
  embedding::TableCall call(kBackwardCheck, context, op.grad.dtype, op.grad.sizes.back());
  const embedding::TableSum sum = read_sum(call, op);
  call.sum_into_table(sum, call.staging.write_contiguous("d_weight", d_weight));
  call.staging.deliver();
}

void backward(const Context& context, const EmbeddingDenseBackward& op,
              const SparseOutput& d_weight_rows) {
  const TensorSpec table = infer(op);
  kBackwardCheck(static_cast<bool>(d_weight_rows), "d_weight_rows must be a function");
  embedding::TableCall call(kBackwardCheck, context, table.dtype, table.sizes[1]);
  call.sum_into_table(read_sum(call, op), {.sparse = &d_weight_rows});
}

}  // namespace fusegrad
