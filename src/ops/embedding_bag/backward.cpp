#include <limits>

#include "core/copy.h"
#include "fusegrad/norm.h"
#include "ops/embedding_bag/call.h"

namespace fusegrad {
namespace bags {
namespace {

using embedding::TableCall;
using embedding::TableSum;

// Each element of `d_out` goes to one of the table, which is thus a table of width 1.
void route_maxima(const Context& context, const EmbeddingBagBackward& op,
                  const OutputView& d_weight) {
  TableCall call(kCheck, context, op.d_out.dtype, 1);
  const TableSum sum{
      .ids = call.read_ids("winners", op.winners, d_weight.numel(), true),
      .rows = {call.staging.read_contiguous("d_out", op.d_out), size_of(op.d_out.dtype)}};
  call.sum_into_table(sum, call.staging.write_contiguous("d_weight", d_weight));
  call.staging.deliver();
}

// Only the device knows which of the jagged bags has a position.
void list_members(const Context& context, Staging& staging, const Bags& bags, bool has_left_over,
                  TableSum& sum) {
  kCheck(bags.count <= std::numeric_limits<uint32_t>::max(),
         "offsets must give under 2^32 bags, but gives ", bags.count);
  ListMembers pass{.ids = sum.ids, .bags = bags};
  const int64_t count = sum.ids.count;
  const int64_t id_bytes = has_left_over ? count * (sum.ids.is_int64 ? 8 : 4) : 0;
  // One allocation, for the host's time.
  auto* memory = static_cast<char*>(staging.allocate(id_bytes + 4 * count));
  sum.sources = pass.sources = reinterpret_cast<uint32_t*>(memory + id_bytes);
  sum.source_count = bags.count;
  if (has_left_over) {
    sum.ids.data = pass.ids_with_gaps = memory;
    sum.ids.has_gaps = true;
  }
  run(context, pass);
}

void sum_by_id(const Context& context, const EmbeddingBagBackward& op, const OptionalOutput& dense,
               const SparseOutput& sparse) {
  TableCall call(kCheck, context, op.d_out.dtype, op.d_out.sizes[1]);
  const auto [bags, ids] = read_bags(context, call, op.bags, op.num_weights);
  TableSum sum{.ids = ids,
               .rows = call.read_rows("d_out", op.d_out),
               .factors = read_sample_weights(call, op.per_sample_weights),
               .padding_idx = op.bags.padding_idx,
               .divides_by_count = op.scale_grad_by_freq};
  if (op.mode == BagMode::kMean) {
    sum.factors = {.dtype = op.scales.dtype,
                   .common = call.staging.read_contiguous("scales", op.scales),
                   .common_group = bags.is_jagged() ? 1 : bags.longest};
  }
  const embedding::TableOutput output = call.write_table(dense, sparse);
  if (bags.count == 0 || ids.count == 0) {
    sum.ids.count = 0;
  } else if (bags.is_jagged()) {
    list_members(context, call.staging, bags, op.bags.include_last_offset, sum);
  } else {
    sum.group = bags.longest;
  }
  call.sum_into_table(sum, output);
  call.staging.deliver();
}

}  // namespace
}  // namespace bags

TensorSpec infer(const EmbeddingBagBackward& op) {
  using bags::kCheck;
  const DType dtype = op.d_out.dtype;
  kCheck.rank("d_out", op.d_out, 2);
  kCheck.floating("d_out", op.d_out);
  const int64_t width = op.d_out.sizes[1];
  int64_t bytes = 0;
  kCheck(op.num_weights >= 0 &&
             !__builtin_mul_overflow(op.num_weights, width * size_of(dtype), &bytes),
         "num_weights must give a table of 0 to 2^63 bytes, but is ", op.num_weights);
  const auto given =
      bags::outputs_of(op.mode, dtype, bags::count_bags(op.bags, op.num_weights), width);
  bags::check_sample_weights(op.per_sample_weights, op.bags, op.mode, dtype);
  kCheck.shape("d_out", op.d_out, given.pooled.sizes);
  kCheck.matches("scales", op.scales, given.scales);
  kCheck.matches("winners", op.winners, given.winners);
  kCheck(op.mode != BagMode::kMax || !op.scale_grad_by_freq,
         "mode must be 'sum' or 'mean' with scale_grad_by_freq, but is 'max'");
  return {dtype, {op.num_weights, width}};
}

void backward(const Context& context, const EmbeddingBagBackward& op, const OutputView& d_weight) {
  bags::kCheck.matches("d_weight", d_weight, infer(op));
  if (d_weight.numel() == 0) return;
  if (op.mode == BagMode::kMax) return bags::route_maxima(context, op, d_weight);
  bags::sum_by_id(context, op, d_weight, {});
}

void backward(const Context& context, const EmbeddingBagBackward& op,
              const SparseOutput& d_weight_rows) {
  infer(op);
  bags::kCheck(op.mode != BagMode::kMax, "mode must be 'sum' or 'mean' with sparse, but is 'max'");
  if (d_weight_rows) bags::sum_by_id(context, op, std::nullopt, d_weight_rows);
}

TensorSpec infer(const SampleWeightsBackward& op) {
  using bags::kCheck;
  const DType dtype = op.weight.dtype;
  kCheck.rank("weight", op.weight, 2);
  kCheck.floating("weight", op.weight);
  const int64_t count = bags::count_bags(op.bags, op.weight.sizes[0]);
  kCheck.matches("d_out", op.d_out, {dtype, {count, op.weight.sizes[1]}});
  return {op.wide ? accumulation_dtype(dtype) : dtype, op.bags.indices.sizes};
}

void backward(const Context& context, const SampleWeightsBackward& op,
              const OutputView& d_per_sample_weights) {
  const TensorSpec spec = infer(op);
  bags::kCheck.matches("d_per_sample_weights", d_per_sample_weights, spec);
  embedding::TableCall call(bags::kCheck, context, op.weight.dtype, op.weight.sizes[1]);
  const bags::StagedBags staged = bags::read_bags(context, call, op.bags, op.weight.sizes[0]);
  bags::Dots pass{
      .ids = staged.ids,
      .bags = staged.bags,
      .table = call.read_rows("weight", op.weight),
      .d_out = call.read_rows("d_out", op.d_out),
      .dtype = op.weight.dtype,
      .width = op.weight.sizes[1],
      .padding_idx = op.bags.padding_idx,
      .dots = call.staging.write_contiguous("d_per_sample_weights", d_per_sample_weights),
      .dots_dtype = spec.dtype};
  pass.access = embedding::access_for(
      pass.dtype, pass.width, pass.table.address_bits() | pass.d_out.address_bits(), choices());
  if (op.d_out.numel() > 0) {
    bags::run(context, pass);
  } else {
    fill_zero(context, pass.dots, spec.numel() * size_of(spec.dtype));
  }
  call.staging.deliver();
}

}  // namespace fusegrad
