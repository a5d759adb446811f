// The passes of var_mean over other dimensions than the last.
#pragma once

#include <cstdint>

#include "core/gpu_profile.h"
#include "fusegrad/context.h"
#include "ops/var_mean/program.h"

namespace fusegrad::var_mean {

// A contiguous [outer, strided, kept, inner] array, reduced over `strided` and `inner`.
struct Shape {
  int64_t outer = 1;
  int64_t strided = 1;
  int64_t kept = 1;
  int64_t inner = 1;

  [[nodiscard]] FUSEGRAD_INLINE int64_t columns() const { return kept * inner; }
  [[nodiscard]] FUSEGRAD_INLINE int64_t results() const { return outer * kept; }
  [[nodiscard]] FUSEGRAD_INLINE int64_t numel() const { return outer * strided * columns(); }
};

// Takes the moments of each column over each slice of `slice_rows` rows. It records them in the
// order [outer, slices, columns].
struct DownColumns {
  const void* input;
  Shape shape;
  int64_t slice_rows;
  int64_t slices;
  Sink sink;
};

// Merges an array of moments.
struct Merge {
  const void* moments;
  Shape shape;
  Sink sink;

  // Merges terms `first`, `first + step` and so on of one result.
  template <class Real, class Sum>
  [[nodiscard]] FUSEGRAD_INLINE Moments<Sum> of(int64_t result, int64_t first, int64_t step) const {
    const auto* start =
        static_cast<const Moments<Real>*>(moments) +
        (result / shape.kept * shape.strided * shape.kept + result % shape.kept) * shape.inner;
    Moments<Sum> merged;
    for (int64_t row = first; row < shape.strided; row += step) {
      for (int64_t i = 0; i < shape.inner; ++i) {
        merged.merge(start[row * shape.columns() + i].template as<Sum>());
      }
    }
    return merged;
  }
};

struct Gradient {
  const void* input;
  Shape shape;
  // One per result; none without a `d_var`.
  const void* moments;
  Slopes slopes;
  void* d_input;

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE T of(T value, int64_t result) const {
    using Real = Wide<T>;
    Real gradient = slopes.at_mean<T>(result);
    if (slopes.d_var != nullptr) {
      const Moments<Real>& found = static_cast<const Moments<Real>*>(moments)[result];
      const Real distance = found.frame.distance(widen(value)) - found.offset;
      gradient += distance * found.frame.unscaled(slopes.slope<T>(result));
    }
    return narrow<T>(gradient);
  }
};

namespace cpu {
int64_t slice_rows(const Shape& shape);
void run(const Context& context, DType dtype, const DownColumns& pass);
void run(const Context& context, DType dtype, const Merge& pass);
void run(const Context& context, DType dtype, const Gradient& pass);
}  // namespace cpu

namespace gpu {
int64_t slice_rows(const Shape& shape, const GpuProfile& gpu);
void run(const Context& context, DType dtype, const DownColumns& pass);
void run(const Context& context, DType dtype, const Merge& pass);
void run(const Context& context, DType dtype, const Gradient& pass);
}  // namespace gpu

}  // namespace fusegrad::var_mean
