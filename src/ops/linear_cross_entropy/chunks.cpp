// Walks the logits a chunk of packed rows at a time.
#include "core/copy.h"
#include "core/sum.h"
#include "ops/linear_cross_entropy/call.h"
#include "ops/linear_cross_entropy/products.h"
#include "ops/matmul/sum_rows.h"

namespace fusegrad::cross_entropy {
namespace {

// `sums` has two rows: the total of the chunks so far, and room for one more.
void add_to_bias(const LossCall& call, const Chunk& chunk, const Matrix& sums) {
  const int64_t classes = call.problem.classes;
  matmul::run(call.context, {chunk.dots.data, chunk.dots.dtype, chunk.rows, classes,
                             chunk.dots.stride, sums.from_row(1).data, sums.dtype});
  const StridedSum both{sums.data, sums.data, sums.dtype, classes, 1, 2, sums.stride};
  add_up(call.context, {&both, 1});
}

}  // namespace

Tallies walk_chunks(LossCall& call, const SlopeSums& sums) {
  const Context& context = call.context;
  const Problem& problem = call.problem;
  const Plan& plan = call.plan;
  const int64_t wide_bytes = size_of(call.wide);
  const auto buffer = [&](DType dtype, int64_t rows, int64_t stride) {
    return Matrix{call.staging.allocate(rows * stride * size_of(dtype)), dtype, stride};
  };
  const Matrix lists = buffer(call.wide, 4, problem.rows);
  const Tallies tallies{lists.data, lists.from_row(1).data, lists.from_row(2).data,
                        lists.from_row(3).data};
  const Matrix d_x{sums.input, call.wide, problem.width};
  const Matrix d_bias = buffer(call.wide, sums.bias == nullptr ? 0 : 2, plan.padded_classes);
  if (sums.bias != nullptr) fill_zero(context, d_bias.data, problem.classes * wide_bytes);

  if (sums.input != nullptr) {
    // No product need write these, and a result holds no stale memory.
    const int64_t first = plan.has_own_products ? 0 : problem.rows;
    fill_zero(context, d_x.from_row(first).data,
              (call.packing.rows - first) * problem.width * wide_bytes);
  }

  const Products products(context, call.gemm, problem, plan, call.head());
  const int64_t bytes = products.bytes_for_dots(sums.any());
  auto* dots = static_cast<char*>(call.staging.allocate(bytes));
  Chunk chunk{.count = &call.packing.totals->count,
              .x = buffer(plan.dtype, plan.chunk_rows, plan.padded_width),
              .dots = {dots, plan.dtype, plan.padded_classes},
              .end = dots + bytes};
  for (; chunk.first < problem.rows; chunk.first += plan.chunk_rows) {
    chunk.rows = lesser(plan.chunk_rows, problem.rows - chunk.first);
    call.pack_input(chunk.x, chunk.first, chunk.rows);
    products.make_dots(chunk);
    run(context, Softmax{call.rule, call.packing, tallies, chunk.dots, chunk.first, chunk.rows,
                         sums.any(), !plan.has_own_products || sums.bias != nullptr, plan.threads,
                         sums.any() ? plan.held_packs : 0});
    if (sums.bias != nullptr) add_to_bias(call, chunk, d_bias);
    if (sums.input != nullptr) products.differentiate_input(chunk, d_x.from_row(chunk.first));
    if (sums.weight != nullptr) {
      products.differentiate_head(chunk, {sums.weight, call.wide, problem.width});
    }
  }

  if (sums.weight != nullptr && problem.rows == 0) {
    fill_zero(context, sums.weight, problem.classes * problem.width * wide_bytes);
  }
  if (sums.bias != nullptr) run(context, Move{{sums.bias, call.wide}, d_bias, 1, problem.classes});
  return tallies;
}

}  // namespace fusegrad::cross_entropy
