#include <cstdint>

#include "core/copy.h"
#include "core/cuda/simt.h"

namespace fusegrad::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnitsPerThread = 4;

template <class T>
FUSEGRAD_KERNEL(kThreads)
copy_kernel(FUSEGRAD_CONSTANT StridedCopy plan) {
  await_earlier_kernels();
  const int64_t first = int64_t{block_index()} * kThreads * kUnitsPerThread + thread_x();
  // A 64-bit division costs several times a 32-bit one.
  const bool small = plan.units <= int64_t{UINT32_MAX};
  T values[kUnitsPerThread];
  int64_t targets[kUnitsPerThread];
  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnitsPerThread; ++i) {
    const int64_t unit = lesser(first + int64_t{i} * kThreads, plan.units - 1);
    const auto offsets = small ? plan.locate(static_cast<uint32_t>(unit)) : plan.locate(unit);
    values[i] = static_cast<const T*>(plan.from)[offsets.from];
    targets[i] = offsets.to;
  }
  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnitsPerThread; ++i) {
    if (first + int64_t{i} * kThreads < plan.units)
      static_cast<T*>(plan.to)[targets[i]] = values[i];
  }
}

}  // namespace

void copy(const Context& context, const StridedCopy& plan) {
  const Kernel kernel = with_unit_type(
      plan.unit_bytes, [](auto unit) { return handle_of<&copy_kernel<decltype(unit)>>(); });
  launch(context, kernel, {ceil_div<int64_t>(plan.units, kThreads * kUnitsPerThread), kThreads},
         plan);
}

}  // namespace fusegrad::cuda
