// The attention of an HSTU layer. No call holds a sequence's scores in memory.
#pragma once

#include <cstdint>
#include <optional>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// For each sequence and head, with the `seen` and `b` of docs/reference.md:
//
//   out[i] = scale * the sum over j of seen(i, j) * silu(alpha * q[i] . k[j] + b(i, j)) * v[j]
struct HstuAttention {
  static constexpr int64_t kMaxHeadSize = 256;

  // [T, H, size] with `offsets`, and otherwise [B, N, H, size]. `v` may have another size.
  TensorView q;
  TensorView k;
  TensorView v;
  // See jagged.h. Rows of no sequence give zeros, and get zero gradients.
  OptionalView offsets{};
  // N, which bounds the lengths. Needed with `offsets`.
  std::optional<int64_t> max_length{};
  double alpha = 1;
  // Default: 1 / N.
  std::optional<double> scale{};

  bool causal = true;
  // [B], int32 or int64: how many of each sequence's last items do not see each other.
  OptionalView targets{};
  // 0 for none.
  int64_t window = 0;
  // How many first items see all but the targets.
  int64_t context = 0;
  // uint8, nonzero where i may see j. Broadcasts to [B, 1, N, N].
  OptionalView mask{};

  // These three have the dtype of `q` or its accumulation dtype. This broadcasts to [B, H, N, N].
  OptionalView bias{};
  // [2M - 1] or [2M - 1, H], with M >= N.
  OptionalView position_bias{};
  // [K + 1] or [K + 1, H]. It needs `time_edges` and `times`.
  OptionalView time_bias{};
  // int64 [K], never falling.
  OptionalView time_edges{};
  // int64, [T] or [B, N]. `query_times` defaults to `times`.
  OptionalView times{};
  OptionalView query_times{};
  // Gives a key that is later than its query a gap of 0.
  bool clamp_gaps = false;

  // Lets a GPU round float32 factors to TF32.
  bool allows_tf32 = false;

  // Each has its input's shape and dtype. One that is left out is not computed.
  struct Gradients {
    OptionalOutput d_q{};
    OptionalOutput d_k{};
    OptionalOutput d_v{};
    OptionalOutput d_bias{};
    OptionalOutput d_position_bias{};
    OptionalOutput d_time_bias{};
  };
};

// Validates the arguments and gives the shape and dtype of the output. Reads no data.
TensorSpec infer(const HstuAttention& op);

void forward(const Context& context, const HstuAttention& op, const OutputView& out);

void backward(const Context& context, const HstuAttention& op, const TensorView& d_out,
              const HstuAttention::Gradients& gradients);

}  // namespace fusegrad
