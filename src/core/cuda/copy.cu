#include <algorithm>
#include <cstdint>
#include <cstdlib>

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

// A copy as planes of two axes: the destination's fastest, and the source's fastest of the rest.
struct Planes {
  StridedCopy::Axis x;
  StridedCopy::Axis y;
  uint32_t tiles_x;
  uint32_t tiles_y;
  bool transposes;
  StridedCopy rest;
};

constexpr int kSide = 64;
constexpr int kLinesAtOnce = kThreads / kSide;

// A block takes a square, so narrow units share their divisions, and both sides of a transpose
// touch whole sectors.
template <class T>
FUSEGRAD_KERNEL(kThreads)
planes_kernel(FUSEGRAD_CONSTANT Planes planes) {
  constexpr int kLines = kSide / kLinesAtOnce;
  await_earlier_kernels();
  const int64_t first_x = int64_t{block_index() % planes.tiles_x} * kSide;
  const int64_t first_y = int64_t{block_index() / planes.tiles_x % planes.tiles_y} * kSide;
  const auto offsets = planes.rest.locate(block_index() / planes.tiles_x / planes.tiles_y);
  const auto width = static_cast<int>(lesser<int64_t>(planes.x.size - first_x, kSide));
  const auto height = static_cast<int>(lesser<int64_t>(planes.y.size - first_y, kSide));
  const int64_t along = planes.transposes ? planes.y.from_stride : planes.x.from_stride;
  const int64_t across = planes.transposes ? planes.x.from_stride : planes.y.from_stride;
  const T* from = static_cast<const T*>(planes.rest.from) + offsets.from +
                  first_x * planes.x.from_stride + first_y * planes.y.from_stride;
  const int lines = thread_x() >= (planes.transposes ? height : width) ? 0
                    : planes.transposes                                ? width
                                                                       : height;
  from = advance(from, (thread_x() * along + thread_y() * across) * int64_t{sizeof(T)});
  T values[kLines]{};
  FUSEGRAD_UNROLL
  for (int i = 0; i < kLines; ++i) {
    if (thread_y() + i * kLinesAtOnce < lines) values[i] = *from;
    from = advance(from, kLinesAtOnce * across * int64_t{sizeof(T)});
  }
  if (planes.transposes) {
    // The spare column keeps a warp's reads in different banks.
    auto* square =
        reinterpret_cast<std::conditional_t<sizeof(T) < 4, uint32_t, T>*>(shared_memory());
    for (int i = 0; i < kLines; ++i)
      square[(thread_y() + i * kLinesAtOnce) * (kSide + 1) + thread_x()] = values[i];
    sync_block();
    for (int i = 0; i < kLines; ++i) {
      values[i] = static_cast<T>(square[thread_x() * (kSide + 1) + thread_y() + i * kLinesAtOnce]);
    }
  }
  if (thread_x() >= width) return;
  T* to = advance(static_cast<T*>(planes.rest.to),
                  (offsets.to + (first_x + thread_x()) * planes.x.to_stride +
                   (first_y + thread_y()) * planes.y.to_stride) *
                      int64_t{sizeof(T)});
  FUSEGRAD_UNROLL
  for (int i = 0; i < kLines; ++i) {
    if (thread_y() + i * kLinesAtOnce < height) *to = values[i];
    to = advance(to, kLinesAtOnce * planes.y.to_stride * int64_t{sizeof(T)});
  }
}

// Returns whether the copy suits that kernel.
bool copy_by_planes(const Context& context, const StridedCopy& plan) {
  if (plan.rank < 2 || plan.unit_bytes < 2 || plan.unit_bytes > 8) return false;
  Planes planes{.rest = plan};
  const auto take_fastest = [&](int64_t StridedCopy::Axis::*stride) {
    StridedCopy::Axis* const end = planes.rest.axes + planes.rest.rank--;
    auto* fastest = std::ranges::min_element(
        planes.rest.axes, end, {}, [&](const auto& axis) { return std::abs(axis.*stride); });
    return *std::rotate(fastest, fastest + 1, end);
  };
  planes.x = take_fastest(&StridedCopy::Axis::to_stride);
  planes.y = take_fastest(&StridedCopy::Axis::from_stride);
  const auto tiles_x = ceil_div<int64_t>(planes.x.size, kSide);
  const auto tiles_y = ceil_div<int64_t>(planes.y.size, kSide);
  const int64_t blocks = plan.units / (planes.x.size * planes.y.size) * tiles_x * tiles_y;
  if (blocks * kSide * kSide > 4 * plan.units || blocks > INT32_MAX) return false;
  planes.tiles_x = static_cast<uint32_t>(tiles_x);
  planes.tiles_y = static_cast<uint32_t>(tiles_y);
  planes.transposes = std::abs(planes.y.from_stride) < std::abs(planes.x.from_stride);
  const Kernel kernel = plan.unit_bytes == 2   ? handle_of<&planes_kernel<uint16_t>>()
                        : plan.unit_bytes == 4 ? handle_of<&planes_kernel<uint32_t>>()
                                               : handle_of<&planes_kernel<uint64_t>>();
  const int shared_bytes =
      planes.transposes ? kSide * (kSide + 1) * greater(plan.unit_bytes, 4) : 0;
  launch(context, kernel, {blocks, kSide, kLinesAtOnce, shared_bytes}, planes);
  return true;
}

}  // namespace

void copy(const Context& context, const StridedCopy& plan) {
  if (copy_by_planes(context, plan)) return;
  const Kernel kernel = with_unit_type(
      plan.unit_bytes, [](auto unit) { return handle_of<&copy_kernel<decltype(unit)>>(); });
  launch(context, kernel, {ceil_div<int64_t>(plan.units, kThreads * kUnitsPerThread), kThreads},
         plan);
}

}  // namespace fusegrad::cuda
