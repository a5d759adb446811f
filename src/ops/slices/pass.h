// The one pass behind the slice operators: each element of the result is the sum of the gradients
// that cover it, and is written once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "core/compiler.h"
#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad::slices {

// Every tensor is seen with three axes: before, along and after the sliced dimension.
enum Axis : uint8_t { kOuter, kAlong, kInner };
using Axes = std::array<int64_t, 3>;

inline int64_t dot(const Axes& a, const Axes& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

struct Box {
  Axes origin;
  Axes sizes;
};

// One gradient, and the positions along the sliced axis that it covers.
struct Part {
  int64_t start;
  int64_t step;
  int64_t count;
  const char* data = nullptr;
  // In bytes, as are all strides here.
  Axes strides{};

  // One past the last position.
  [[nodiscard]] int64_t end() const { return start + (count - 1) * step + 1; }

  // What lies in `box`, counted from its origin. A part of one position has step 1.
  [[nodiscard]] Part within(const Box& box) const {
    const int64_t low = box.origin[kAlong];
    const int64_t high = std::min(low + box.sizes[kAlong], end());
    if (high <= std::max(low, start)) return {0, 1, 0};
    const int64_t skipped = low <= start ? 0 : ceil_div(low - start, step);
    const int64_t kept = ceil_div(high - start, step) - skipped;
    return {start + skipped * step - low, kept > 1 ? step : 1, kept,
            data + dot({box.origin[kOuter], skipped, box.origin[kInner]}, strides), strides};
  }
};

struct Pass {
  DType dtype;
  char* result;
  Axes sizes;
  Axes strides;
  // None is empty. Sums follow this order, and a GPU finds a part quickest if it is by start.
  std::vector<Part> parts;
  // Whether no position is covered twice, so that moving bits will do.
  bool disjoint;
};

// Cuts the result into boxes of at most `most` elements, each a stretch of its row-major order.
class Tiling {
 public:
  Tiling(const Axes& sizes, int64_t most) : sizes_(sizes) {
    for (const Axis axis : {kInner, kAlong, kOuter}) {
      tile_[axis] = std::min(sizes[axis], most);
      counts_[axis] = ceil_div(sizes[axis], tile_[axis]);
      most /= tile_[axis];
    }
  }

  [[nodiscard]] int64_t count() const { return counts_[0] * counts_[1] * counts_[2]; }

  [[nodiscard]] Box box(int64_t index) const {
    Box box{};
    for (const Axis axis : {kInner, kAlong, kOuter}) {
      box.origin[axis] = index % counts_[axis] * tile_[axis];
      box.sizes[axis] = std::min(tile_[axis], sizes_[axis] - box.origin[axis]);
      index /= counts_[axis];
    }
    return box;
  }

 private:
  Axes sizes_;
  Axes tile_{};
  Axes counts_{};
};

namespace cpu {
void run(const Context& context, const Pass& pass);
}  // namespace cpu

namespace gpu {
// The kernels count in 32 bits, with room to add two positions. A larger result is cut up.
inline constexpr int64_t kLaunchElements = int64_t{1} << 30;

void run(const Context& context, const Pass& pass, int64_t launch_elements = kLaunchElements);
}  // namespace gpu

}  // namespace fusegrad::slices
