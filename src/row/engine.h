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

}  // namespace cpu

namespace gpu {

template <class Program>
std::span<const GpuKernel> kernels(DType dtype);

void run(const Context& context, const void* program, const Norm& norm, const GpuPlan& plan);
void draw_mask(const Context& context, const Dropout& dropout, int64_t rows);
// Writes a rotated copy for each head (see rotation.h) of each parameter that the norm has.
void rotate_parameters(const Context& context, const Norm& norm, void* weights, void* biases);

}  // namespace gpu
}  // namespace fusegrad::row
