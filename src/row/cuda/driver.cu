// Launches a GPU plan, and holds the small kernels that serve every program.
#include "core/cuda/simt.h"
#include "row/cuda/cursor.h"
#include "row/engine.h"

namespace fusegrad::row::gpu {
namespace {

constexpr int kMaskThreads = 256;
constexpr int kRotateThreads = 256;

FUSEGRAD_KERNEL(kMaskThreads)
mask_kernel(FUSEGRAD_CONSTANT Dropout dropout, int64_t rows) {
  cuda::await_earlier_kernels();
  const int64_t index = int64_t{cuda::block_index()} * kMaskThreads + cuda::thread_x();
  if (index >= rows * dropout.row_bytes) return;
  dropout.mask[index] = draw_live_byte(dropout, dropout.read_seed(), index / dropout.row_bytes,
                                       index % dropout.row_bytes);
}

template <class Bits>
FUSEGRAD_DEVICE void copy_rotated(const void* from, void* to, int64_t width, int64_t column) {
  FUSEGRAD_UNROLL
  for (int head = 0; head < kPackSize; ++head) {
    const int64_t source = column + head - (column + head < width ? 0 : width);
    static_cast<Bits*>(to)[head * rotated_length(width) + column] =
        column < width ? static_cast<const Bits*>(from)[source] : 0;
  }
}

FUSEGRAD_KERNEL(kRotateThreads)
rotate_kernel(FUSEGRAD_CONSTANT Norm norm, void* weights, void* biases) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const bool is_bias = cuda::thread_y() == 1;
  const Parameter& from = is_bias ? norm.bias : norm.weight;
  void* to = is_bias ? biases : weights;
  const int64_t column = int64_t{cuda::block_index()} * cuda::threads_x() + cuda::thread_x();
  if (column >= rotated_length(norm.width)) return;
  if (from.element_bytes == 2) copy_rotated<uint16_t>(from.data, to, norm.width, column);
  if (from.element_bytes == 4) copy_rotated<uint32_t>(from.data, to, norm.width, column);
}

}  // namespace

void run(const Context& context, const void* program, const Norm& norm, const GpuPlan& plan) {
  GpuGrid grid = plan.grid;
  void* arguments[] = {const_cast<void*>(program), const_cast<Norm*>(&norm), &grid};
  if (plan.storage == Storage::kSplit) {
    grid.phase = Phase::kTileSums;
    cuda::launch_with(context, plan.kernel.handle, plan.launch, arguments);
    grid.phase = Phase::kFinish;
  }
  cuda::launch_with(context, plan.kernel.handle, plan.launch, arguments);
}

void draw_mask(const Context& context, const Dropout& dropout, int64_t rows) {
  cuda::launch(context, cuda::handle_of<&mask_kernel>(),
               {ceil_div<int64_t>(rows * dropout.row_bytes, kMaskThreads), kMaskThreads}, dropout,
               rows);
}

void rotate_parameters(const Context& context, const Norm& norm, void* weights, void* biases) {
  constexpr int kColumns = kRotateThreads / 2;
  cuda::launch(context, cuda::handle_of<&rotate_kernel>(),
               {ceil_div<int64_t>(norm.width, kColumns), kColumns, 2}, norm, weights, biases);
}

}  // namespace fusegrad::row::gpu
