#include <algorithm>

#include "core/sequences.h"
#include "fusegrad/hstu_attention.h"
#include "fusegrad/norm.h"
#include "ops/attention/call.h"

namespace fusegrad {
namespace {

using attention::kCheck;

void check_factors(const HstuAttention& op) {
  const size_t rank = op.offsets ? 3 : 4;
  kCheck(op.q.sizes.size() == rank, "q must have ", rank, " dimensions ",
         op.offsets ? "with" : "without", " offsets, but has shape ", op.q.sizes);
  kCheck.floating("q", op.q);
  kCheck.matches("k", op.k, op.q);
  kCheck.rank("v", op.v, rank);
  TensorSpec like_q = op.q;
  like_q.sizes.back() = op.v.sizes.back();
  kCheck.matches("v", op.v, like_q);
  for (const auto& [name, view] : {std::pair{"q", &op.q}, std::pair{"v", &op.v}}) {
    kCheck(view->sizes.back() <= HstuAttention::kMaxHeadSize, name, " must have heads of at most ",
           HstuAttention::kMaxHeadSize, " elements, but has shape ", view->sizes);
  }
  kCheck(op.q.sizes.end()[-2] <= INT32_MAX, "q must have under 2^31 heads, but has shape ",
         op.q.sizes);
}

void check_lengths(const HstuAttention& op) {
  if (op.offsets) {
    check_offsets(kCheck, *op.offsets);
    kCheck(op.max_length.has_value(), "max_length must be given with offsets, but is None");
  } else if (op.max_length) {
    kCheck(op.max_length == op.q.sizes[1], "max_length must be ", op.q.sizes[1],
           ", the length of q, but is ", *op.max_length);
  }
  check_max_length(kCheck, "max_length", attention::max_length_of(op));
  if (op.targets) {
    kCheck.shape("targets", *op.targets, {attention::batch_of(op)});
    kCheck.integral("targets", *op.targets);
  }
  kCheck(op.window >= 0, "window must not be negative, but is ", op.window);
  kCheck(op.context >= 0, "context must not be negative, but is ", op.context);
}

void check_broadcast(const char* name, const TensorSpec& given, const Dims& whole) {
  const auto fits = [](int64_t size, int64_t full) { return size == 1 || size == full; };
  kCheck(given.sizes.size() <= whole.size() &&
             std::equal(given.sizes.rbegin(), given.sizes.rend(), whole.rbegin(), fits),
         name, " must broadcast to shape ", whole, ", but has ", given.sizes);
}

void check_table(const char* name, const TensorSpec& table, int64_t heads) {
  const size_t rank = table.sizes.size();
  kCheck(rank == 1 || (rank == 2 && table.sizes[1] == heads), name,
         " must be a vector, or have a column for each of ", heads, " heads, but has shape ",
         table.sizes);
}

void check_times(const HstuAttention& op) {
  kCheck(op.time_bias || !(op.time_edges || op.times || op.query_times),
         "time_bias must be given with time_edges or times, but is None");
  if (!op.time_bias) return;
  if (!op.time_edges || !op.times) {
    kCheck.fail(op.times ? "time_edges" : "times", " must be given with time_bias, but is None");
  }
  check_table("time_bias", *op.time_bias, op.q.sizes.end()[-2]);
  kCheck.rank("time_edges", *op.time_edges, 1);
  kCheck.dtype("time_edges", *op.time_edges, DType::kInt64, DType::kInt64);
  const int64_t edges = op.time_edges->sizes[0];
  kCheck(edges <= kLongestSequence, "time_edges must have under 2^30 elements, but has ", edges);
  kCheck(op.time_bias->sizes[0] == edges + 1, "time_bias must have ", edges + 1,
         " entries, one more than time_edges, but has shape ", op.time_bias->sizes);
  const TensorSpec rows{DType::kInt64, {op.q.sizes.begin(), op.q.sizes.end() - 2}};
  kCheck.matches("times", *op.times, rows);
  if (op.query_times) kCheck.matches("query_times", *op.query_times, rows);
}

void check_biases(const HstuAttention& op) {
  const int64_t batch = attention::batch_of(op);
  const int64_t heads = op.q.sizes.end()[-2];
  const int64_t length = attention::max_length_of(op);
  if (op.mask) {
    kCheck.dtype("mask", *op.mask, DType::kUInt8, DType::kUInt8);
    check_broadcast("mask", *op.mask, {batch, 1, length, length});
  }
  for (const auto& [name, view] :
       {std::pair{"bias", &op.bias}, std::pair{"position_bias", &op.position_bias},
        std::pair{"time_bias", &op.time_bias}}) {
    if (*view) kCheck.dtype(name, **view, op.q.dtype, accumulation_dtype(op.q.dtype));
  }
  if (op.bias) check_broadcast("bias", *op.bias, {batch, heads, length, length});
  if (const auto& table = op.position_bias) {
    check_table("position_bias", *table, heads);
    kCheck(table->sizes[0] % 2 == 1 && table->sizes[0] >= 2 * length - 1,
           "position_bias must have an odd number of entries, at least ", 2 * length - 1,
           ", but has shape ", table->sizes);
  }
  check_times(op);
}

void check_gradient(const char* name, const OptionalOutput& gradient, const TensorSpec* input) {
  if (!gradient) return;
  if (input == nullptr) kCheck.fail(name, " must be left out when its input is");
  kCheck.matches(name, *gradient, *input);
}

}  // namespace

TensorSpec infer(const HstuAttention& op) {
  check_factors(op);
  check_lengths(op);
  check_biases(op);
  return op.v;
}

void forward(const Context& context, const HstuAttention& op, const OutputView& out) {
  kCheck.matches("out", out, infer(op));
  attention::AttentionCall(context, op).forward(out);
}

void backward(const Context& context, const HstuAttention& op, const TensorView& d_out,
              const HstuAttention::Gradients& gradients) {
  kCheck.matches("d_out", d_out, infer(op));
  const auto given = [](const OptionalView& view) { return view ? &*view : nullptr; };
  check_gradient("d_q", gradients.d_q, &op.q);
  check_gradient("d_k", gradients.d_k, &op.k);
  check_gradient("d_v", gradients.d_v, &op.v);
  check_gradient("d_bias", gradients.d_bias, given(op.bias));
  check_gradient("d_position_bias", gradients.d_position_bias, given(op.position_bias));
  check_gradient("d_time_bias", gradients.d_time_bias, given(op.time_bias));
  attention::AttentionCall(context, op).backward(d_out, gradients);
}

}  // namespace fusegrad
