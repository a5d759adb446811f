// A 16-bit GEMM as float32 GEMMs of blocks, for CPUs that have no 16-bit multiply.
//
// A BLAS falls back to plain loops there, many times slower than converting. Each result is still
// rounded once, and the scratch memory has a fixed bound.
#pragma once

#include <array>
#include <cstdint>

#include "core/copy.h"
#include "core/cpu.h"
#include "core/workspace.h"
#include "fusegrad/matmul.h"

namespace fusegrad::matmul {

class WidenedGemm {
 public:
  // Every call must equal `shape`, apart from where its matrices start.
  WidenedGemm(const Context& context, const Gemm& gemm, const GemmCall& shape);

  void operator()(const GemmCall& call);

 private:
  // Along the batch, m, n and k.
  using Extents = std::array<int64_t, 4>;

  // The float32 copy of one operand's block.
  struct Copy {
    float* data = nullptr;
    const void* source = nullptr;
    Dims sizes;
  };

  GemmCall::Matrices widen(GemmCall::Matrices operand, const Dims& first, Dims sizes, Copy& copy);
  void multiply_block(const GemmCall& call, const Extents& first, const Extents& sizes);

  const Context& context_;
  const Gemm& gemm_;
  DType dtype_;
  Workspace workspace_;
  Extents block_;
  Copy a_;
  Copy b_;
  float* bias_ = nullptr;
  // A block of results and, if k is cut, a second one for the next terms.
  float* sums_ = nullptr;
};

// Converts units [begin, end) from or to float32. Built once per instruction set.
template <Isa kIsa>
void convert_units(DType to, DType from, const StridedCopy& plan, int64_t begin, int64_t end);

}  // namespace fusegrad::matmul
