// The rates that the products' planners reckon with. Only their ratios matter.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "core/cuda/runtime.h"
#include "fusegrad/tensor.h"

namespace fusegrad::matmul {

// Times are in microseconds.
struct Machine {
  // A null `gpu` means the CPU, whose thread count plays no part.
  Machine(const GpuProfile* gpu, DType dtype, bool lacks_multiply = false, bool uses_tf32 = false)
      : gpu(gpu), element_bytes(size_of(dtype)), lacks_multiply(lacks_multiply) {
    if (gpu == nullptr) return;
    // Those of an H100's multiprocessor.
    bytes_per_time = 22e3 * gpu->multiprocessors;
    products_per_time = (element_bytes == 2         ? 2.8e6
                         : dtype == DType::kFloat32 ? 1.2e6
                                                    : 0.2e6) *
                        gpu->multiprocessors;
    if (dtype == DType::kFloat32 && !uses_tf32)
      least_product_time = 1 / (0.2e6 * gpu->multiprocessors);
    launch_time = 3;
  }

  // The current GPU, or this CPU.
  static Machine of(const Context& context, DType dtype) {
    return {cuda::profile_for(context), dtype,
            context.device == Device::kCpu && cpu_lacks_multiply(dtype), context.gemm_uses_tf32};
  }

  [[nodiscard]] double time_to_move(double elements) const {
    return elements * element_bytes / bytes_per_time;
  }

  // A pass that reads and writes this many elements between them.
  [[nodiscard]] double time_of_pass(double elements) const {
    return launch_time + time_to_move(elements);
  }

  const GpuProfile* gpu;
  int element_bytes;
  // A CPU that has no instructions to multiply this 16-bit dtype.
  bool lacks_multiply;
  double bytes_per_time = 10e3;
  double products_per_time = 50e3;
  // Of one multiplication in float32 without TF32. It bounds all ways to call BLAS alike, so the
  // choice among them is made at TF32's rate.
  double least_product_time = 0;
  double launch_time = 1;
};

}  // namespace fusegrad::matmul
