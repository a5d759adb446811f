// Matrix products of any rank, and their gradients.
//
// Each is one contraction. This library's kernels take the shapes that a BLAS is slow on, such as
// thin, tiny and broadcast ones. The rest run on the GEMM that the caller passes in.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// c[i] = a[i] * b[i] + bias for each i < batches, on the context's device and stream.
struct GemmCall {
  // In `a` and `b`, one of the last two strides is 1, and the other is at least the size along the
  // first. In `c` that is the last. Only `a` and `b` may have a batch stride of 0.
  struct Matrices {
    const void* data = nullptr;
    int64_t batch_stride = 0;
    int64_t row_stride = 0;
    int64_t column_stride = 0;
    bool conjugated = false;
  };

  // The product's; or float32 for a 16-bit product, on a CPU that has no multiply for it.
  DType dtype = DType::kFloat32;
  // `dtype`; or float32, for 16-bit matrices on a GPU: a batch, or a gradient that is float32.
  DType c_dtype = DType::kFloat32;
  int64_t batches = 1;
  // a is [m, k], b is [k, n] and c is [m, n]. None is 0.
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Matrices a;
  Matrices b;
  Matrices c;
  // Null, or n contiguous elements that are added to every row. Never with a batch.
  const void* bias = nullptr;
  // Whether the product is added to what `c` holds. Only `linear_cross_entropy` asks for that, and
  // never with a batch or a bias.
  bool accumulates = false;
};

using Gemm = std::function<void(const GemmCall& call)>;

// A floating-point or complex tensor, or its complex conjugate.
struct Factor : TensorView {
  Factor() = default;
  Factor(TensorView view, bool conjugated = false)
      : TensorView(std::move(view)), conjugated(conjugated) {}

  bool conjugated = false;
};

// a @ b, with NumPy's rules for vectors and for broadcasting. All tensors have one dtype, but a
// gradient of 16-bit factors may be float32, and is then never rounded to 16 bits.
struct Matmul {
  Factor a;
  Factor b;

  // Each has its operand's shape. One that is left out is not computed, and the data of the other
  // operand is then not read. They are quickest when contiguous, or transposed from contiguous.
  struct Gradients {
    OptionalOutput d_a{};
    OptionalOutput d_b{};
  };
};

// Validates the arguments and gives the shape and dtype of the output. Reads no data.
TensorSpec infer(const Matmul& op);

void forward(const Context& context, const Gemm& gemm, const Matmul& op, const OutputView& out);

// d_a = grad @ conj(b)^T and d_b = conj(a)^T @ grad, each summed where its operand is broadcast.
void backward(const Context& context, const Gemm& gemm, const Matmul& op, const Factor& grad,
              const Matmul::Gradients& gradients);

// input @ weight^T + bias
struct Linear {
  // [..., in] and [out, in]
  Factor input;
  Factor weight;
  // [out]. Backward does not read it.
  OptionalView bias{};

  struct Gradients {
    OptionalOutput d_input{};
    OptionalOutput d_weight{};
    // Needs a `grad` that is not conjugated.
    OptionalOutput d_bias{};
  };
};

TensorSpec infer(const Linear& op);

void forward(const Context& context, const Gemm& gemm, const Linear& op, const OutputView& out);

void backward(const Context& context, const Gemm& gemm, const Linear& op, const Factor& grad,
              const Linear::Gradients& gradients);

}  // namespace fusegrad
