// The entry points of the CPU and CUDA engines. Each program's kernels are instantiated in its
// operator's kernels.cpp, once per instruction set, and kernels.cu.
#pragma once

#include <cstdint>
#include <span>

#include "core/cpu.h"
#include "fusegrad/context.h"
#include "row/norm.h"
#include "row/plan.h"

namespace fusegrad::row {

// out[i] = the sum over j of in[i * output_stride + j * term_stride], in double and in a fixed
// order. `in` has the accumulation type of `dtype`.
struct StridedSum {
  const void* in = nullptr;
  void* out = nullptr;
  DType dtype = DType::kFloat32;
  int64_t outputs = 0;
  int64_t output_stride = 1;
  int64_t terms = 0;
  int64_t term_stride = 0;
};

// On the context's device: one sum, or two of the same shape.
void sum(const Context& context, std::span<const StridedSum> sums);

namespace cpu {

struct Task {
  int64_t row_block;
  int64_t row_begin;
  int64_t row_end;
  int tile;
};

using Kernel = void (*)(const void* program, const Norm& norm, const Grid& grid, const Task& task);

template <class Program, Isa kIsa>
Kernel kernel(DType dtype);

// Draws the mask of rows [begin, end), which have `columns` columns.
template <Isa kIsa>
void draw_mask_rows(const Dropout& dropout, int64_t columns, int64_t begin, int64_t end);

void run(const Context& context, Kernel kernel, const void* program, const Norm& norm,
         const CpuPlan& plan, bool backward);
void draw_mask(const Context& context, Isa isa, const Dropout& dropout, int64_t rows,
               int64_t columns);
void sum(const Context& context, std::span<const StridedSum> sums);

}  // namespace cpu

namespace gpu {

template <class Program>
std::span<const GpuKernel> kernels(DType dtype);

void run(const Context& context, const void* program, const Norm& norm, const GpuPlan& plan);
void draw_mask(const Context& context, const Dropout& dropout, int64_t rows);
// Writes a rotated copy for each head (see rotation.h) of each parameter that the norm has.
void rotate_parameters(const Context& context, const Norm& norm, void* weights, void* biases);
// Takes one sum, or two of the same shape, in one launch.
void sum(const Context& context, std::span<const StridedSum> sums);

}  // namespace gpu
}  // namespace fusegrad::row
