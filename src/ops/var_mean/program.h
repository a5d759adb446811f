// The arithmetic of var_mean. Reductions along rows run on the row engine; the column passes
// declared here serve the other dimensions, and backward.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"
#include "row/math.h"
#include "row/norm.h"

namespace fusegrad::var_mean {

using row::Moments;

// Where moments go: into var and mean or, if `moments` is set, whole into that array.
struct Sink {
  void* var = nullptr;
  void* mean = nullptr;
  void* moments = nullptr;
  row::Scalar count;
  // 1 / max(count - correction, 0).
  row::Scalar inverse_divisor;

  template <class T, class Sum>
  FUSEGRAD_INLINE void record(int64_t index, const Moments<Sum>& found) const {
    using Real = Wide<T>;
    if (moments != nullptr) {
      static_cast<Moments<Real>*>(moments)[index] = found.template as<Real>();
      return;
    }
    // The mean of nothing is 0 / 0.
    const Sum center =
        count.as<Sum>() == 0 ? found.squares / found.count : found.pivot + found.offset;
    const Sum spread = count.as<Sum>() == 0 ? center : found.squares * inverse_divisor.as<Sum>();
    static_cast<T*>(var)[index] = narrow<T>(static_cast<Real>(spread));
    static_cast<T*>(mean)[index] = narrow<T>(static_cast<Real>(center));
  }
};

struct AlongRows : row::ForwardProgram {
  static constexpr bool kOnlyMoments = true;

  row::Rows input;
  Sink sink;

  template <class Visit>
  FUSEGRAD_INLINE void for_each_operand(Visit visit) {
    visit(input);
  }

  template <class At>
  [[nodiscard]] FUSEGRAD_INLINE auto load(const At& at) const {
    return at.load(input);
  }
};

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
  // One of each per result. Without `d_var` there are no moments.
  const void* moments;
  const void* d_var;
  const void* d_mean;
  row::Scalar inverse_count;
  row::Scalar inverse_divisor;
  void* d_input;

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE T of(T value, int64_t result) const {
    using Real = Wide<T>;
    Real gradient = 0;
    if (d_mean != nullptr) {
      gradient = widen(static_cast<const T*>(d_mean)[result]) * inverse_count.as<Real>();
    }
    if (d_var != nullptr) {
      const Moments<Real>& found = static_cast<const Moments<Real>*>(moments)[result];
      const Real slope =
          2 * widen(static_cast<const T*>(d_var)[result]) * inverse_divisor.as<Real>();
      gradient += ((widen(value) - found.pivot) - found.offset) * slope;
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
int64_t slice_rows(const Shape& shape);
void run(const Context& context, DType dtype, const DownColumns& pass);
void run(const Context& context, DType dtype, const Merge& pass);
void run(const Context& context, DType dtype, const Gradient& pass);
}  // namespace gpu

}  // namespace fusegrad::var_mean
