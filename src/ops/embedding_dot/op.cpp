#include "fusegrad/norm.h"
#include "ops/embedding_dot/steps.h"

namespace fusegrad {
namespace embedding_dot {

EmbeddingDot::Outputs<TensorSpec> infer(const Check& check, const EmbeddingDot& op,
                                        const char* indices_name) {
  const DType dtype = op.queries.dtype;
  check.floating("queries", op.queries);
  check.rank("queries", op.queries, 2);
  check.rank("weight", op.weight, 2);
  check.matches("weight", op.weight, {dtype, {op.weight.sizes[0], op.queries.sizes[1]}});
  check.integral(indices_name, op.indices);
  check.rank(indices_name, op.indices, 2);
  check.shape(indices_name, op.indices, {op.queries.sizes[0], op.indices.sizes[1]});
  check.eps(op.eps);
  check.padding_idx(op.padding_idx, op.weight.sizes[0]);
  const DType wide = accumulation_dtype(dtype);
  return {{op.wide ? wide : dtype, op.indices.sizes},
          {wide, op.normalize ? op.indices.sizes : Dims{0}}};
}

embedding::Dot prepare(embedding::TableCall& call, const EmbeddingDot& op) {
  embedding::Dot pass{.queries = call.read_rows("queries", op.queries),
                      .table = call.read_rows("weight", op.weight),
                      .width = op.queries.sizes[1],
                      .eps = op.eps};
  pass.access =
      embedding::access_for(op.queries.dtype, pass.width,
                            pass.queries.address_bits() | pass.table.address_bits(), choices());
  return pass;
}

void backward(const Check& check, const Context& context, const EmbeddingDot& op,
              const Incoming& incoming, const EmbeddingDot::Gradients& gradients) {
  const DType dtype = op.queries.dtype;
  const auto specs = infer(check, op, incoming.indices_name);
  const auto& [d_queries, d_weight, d_weight_rows] = gradients;
  check.shape(incoming.d_out_name, incoming.d_out, specs.dots.sizes);
  check.dtype(incoming.d_out_name, incoming.d_out, dtype, accumulation_dtype(dtype));
  check.matches("scales", incoming.scales, specs.scales);
  if (d_queries) check.matches("d_queries", *d_queries, op.queries);
  if (d_weight) check.matches("d_weight", *d_weight, op.weight);
  if (!d_queries && !gradients.has_table()) return;

  embedding::TableCall call(check, context, dtype, op.queries.sizes[1]);
  Staging& staging = call.staging;
  embedding::TableSum sum{.ids = call.read_ids(incoming.indices_name, op.indices,
                                               op.weight.sizes[0], incoming.has_gaps),
                          .group = op.indices.sizes[1],
                          .factors = {staging.read_contiguous(incoming.d_out_name, incoming.d_out),
                                      incoming.d_out.dtype},
                          .padding_idx = op.padding_idx,
                          .eps = op.eps};
  const bool by_query = incoming.common != nullptr && incoming.common->sizes.size() == 1;
  if (incoming.common != nullptr) {
    sum.factors.common = staging.read_contiguous("d_loss", *incoming.common);
    sum.factors.common_group = by_query ? sum.group : 0;
  }
  embedding::Rows own_rows;
  if (d_queries && incoming.positive_rows != nullptr && incoming.query_slopes == nullptr) {
    own_rows = call.read_rows("positive_rows", *incoming.positive_rows);
  }
  embedding::Rows table;
  if (d_queries || op.normalize) table = call.read_rows("weight", op.weight);
  if (gradients.has_table()) sum.rows = call.read_rows("queries", op.queries);
  embedding::Factors scaled = sum.factors;
  if (op.normalize) {
    sum.normalized_table = table;
    scaled.scales = staging.read_contiguous("scales", incoming.scales);
  }
  const void* known = d_queries && incoming.query_slopes != nullptr
                          ? staging.read_contiguous("query_slopes", *incoming.query_slopes)
                          : nullptr;
  void* of_queries = d_queries ? staging.write_contiguous("d_queries", *d_queries) : nullptr;
  const embedding::TableOutput of_weight = call.write_table(d_weight, d_weight_rows);
  if (known != nullptr) {
    call.run(embedding::Scale{known, sum.factors.common, op.queries.numel(), of_queries,
                              by_query ? op.queries.sizes[1] : 0});
  } else if (d_queries) {
    call.sum_into_bags(sum.ids, table, own_rows, scaled, op.queries.sizes[0], of_queries, dtype);
  }
  if (gradients.has_table()) call.sum_into_table(sum, of_weight);
  staging.deliver();
}

}  // namespace embedding_dot

namespace {
constexpr Check kCheck{"embedding_dot"};
}  // namespace

EmbeddingDot::Outputs<TensorSpec> infer(const EmbeddingDot& op) {
  return embedding_dot::infer(kCheck, op, "indices");
}

void forward(const Context& context, const EmbeddingDot& op,
             const EmbeddingDot::Outputs<OutputView>& outputs) {
  const auto specs = infer(op);
  kCheck.matches("dots", outputs.dots, specs.dots);
  kCheck.matches("scales", outputs.scales, specs.scales);
  embedding::TableCall call(kCheck, context, op.queries.dtype, op.queries.sizes[1]);
  embedding::Dot pass = embedding_dot::prepare(call, op);
  pass.ids = call.read_ids("indices", op.indices, op.weight.sizes[0]);
  if (pass.ids.count == 0) return;
  pass.group = op.indices.sizes[1];
  pass.dots = call.staging.write_contiguous("dots", outputs.dots);
  pass.dots_dtype = specs.dots.dtype;
  if (op.normalize) pass.scales = call.staging.write_contiguous("scales", outputs.scales);
  call.run(pass);
  call.staging.deliver();
}

void backward(const Context& context, const EmbeddingDot& op, const TensorView& d_out,
              const TensorView& scales, const EmbeddingDot::Gradients& gradients) {
  embedding_dot::backward(kCheck, context, op, {"indices", "d_out", d_out, scales}, gradients);
}

}  // namespace fusegrad
