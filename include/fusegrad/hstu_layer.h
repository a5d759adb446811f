// A whole HSTU layer on a jagged batch:
//
//   u, v, q, k = split(layer_norm(x) @ in_weight + in_bias)
//   a = hstu_attention(q, k, v)
//   gated = u * layer_norm(a), or with `concat`, cat([u, middle, u * layer_norm(a)])
//   out = x + dropout(gated) @ out_weight + out_bias
#pragma once

#include <cstdint>
#include <optional>

#include "fusegrad/context.h"
#include "fusegrad/hstu_attention.h"
#include "fusegrad/matmul.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

struct HstuLayer {
  enum class Style : uint8_t {
    // All four parts go through SiLU, and `middle` is layer_norm(a).
    kResearch,
    // Only u does, and `middle` is a.
    kProduction,
  };

  // [T, width]
  TensorView x;
  // The parameters have the inner dtype, or float32 beside a 16-bit one.
  // [width, 2 * heads * (value size + head_size)]
  TensorView in_weight;
  // [heads * value size, width], or three times as tall with `concat`.
  TensorView out_weight;
  OptionalView in_bias{};
  OptionalView out_bias{};
  OptionalView in_norm_weight{};
  OptionalView in_norm_bias{};
  // A value for each column of a, or with `per_head_norm` for each head.
  OptionalView out_norm_weight{};
  OptionalView out_norm_bias{};

  // All but its q, k, v and dense bias. It needs `offsets`.
  HstuAttention attention{};
  int64_t heads = 1;
  int64_t head_size = 0;

  Style style = Style::kResearch;
  bool concat = false;
  bool per_head_norm = false;
  double eps = 1e-6;
  double dropout_ratio = 0;
  // Whether backward computes u, v, q and k again.
  bool recompute = false;
  // Rows of no sequence then are not read, give zeros and get zero gradients. Otherwise they pass
  // through the layer, and only their a is zero.
  bool clears_spare_rows = true;
  // Of everything between the first norm and the residual. It may be 16-bit beside a float32 x.
  // Default: that of x.
  std::optional<DType> inner_dtype{};

  // What forward leaves for backward, in the inner dtype.
  template <class Tensor>
  struct Saved {
    // a
    Tensor attended;
    // The four parts before any SiLU. Of shape [0] with `recompute`.
    Tensor projected;
    // v, q and k after it. Of shape [0] with `recompute`, and in the production style.
    Tensor activated;
  };

  template <class Tensor>
  struct Outputs {
    Tensor out;
    Saved<Tensor> saved;
  };

  // Each has its input's shape and dtype. One that is left out is not computed.
  struct Gradients {
    OptionalOutput d_x{};
    OptionalOutput d_in_weight{};
    OptionalOutput d_out_weight{};
    OptionalOutput d_in_bias{};
    OptionalOutput d_out_bias{};
    OptionalOutput d_in_norm_weight{};
    OptionalOutput d_in_norm_bias{};
    OptionalOutput d_out_norm_weight{};
    OptionalOutput d_out_norm_bias{};
    OptionalOutput d_position_bias{};
    OptionalOutput d_time_bias{};
  };
};

// Validates the arguments and gives the shape and dtype of every output. Reads no data.
HstuLayer::Outputs<TensorSpec> infer(const HstuLayer& op);

// On the CPU, `gemm` is called from the threads of the context's `parallel_for`, several at once.
void forward(const Context& context, const Gemm& gemm, const HstuLayer& op, Seed seed,
             const HstuLayer::Outputs<OutputView>& outputs);

// It draws the dropout mask again, so `seed` must be forward's.
void backward(const Context& context, const Gemm& gemm, const HstuLayer& op, Seed seed,
              const TensorView& d_out, const HstuLayer::Saved<TensorView>& saved,
              const HstuLayer::Gradients& gradients);

}  // namespace fusegrad
