// The arithmetic of var_mean. Reductions along rows and their gradients run on the row engine;
// the passes declared here serve the other dimensions.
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
  static constexpr bool kMayRotate = true;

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

// The gradient of a result is linear in each of its values' distances from their mean.
struct Slopes {
  // One per result, or null.
  const void* d_var;
  const void* d_mean;
  row::Scalar inverse_count;
  row::Scalar inverse_divisor;

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE Wide<T> slope(int64_t result) const {
    return 2 * widen(static_cast<const T*>(d_var)[result]) * inverse_divisor.as<Wide<T>>();
  }

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE Wide<T> at_mean(int64_t result) const {
    if (d_mean == nullptr) return 0;
    return widen(static_cast<const T*>(d_mean)[result]) * inverse_count.as<Wide<T>>();
  }
};

// Takes each row's mean and writes its gradient, in one pass. It needs a `d_var`.
struct RowGradient : row::ForwardProgram {
  static constexpr bool kOwnScaling = true;
  static constexpr bool kMayRotate = true;

  row::Rows input;
  row::Rows d_input;
  Slopes slopes;

  template <class Visit>
  FUSEGRAD_INLINE void for_each_operand(Visit visit) {
    visit(input, d_input);
  }

  template <class At>
  [[nodiscard]] FUSEGRAD_INLINE auto load(const At& at) const {
    return at.load(input);
  }

  template <class T, class Real>
  [[nodiscard]] FUSEGRAD_INLINE row::Scaling<Real> scaling(int64_t row,
                                                           const Moments<Real>& found) const {
    const Real slope = slopes.slope<T>(row);
    return {found.pivot, slope, slopes.at_mean<T>(row) - found.offset * slope};
  }

  template <class At, class In, class Value>
  FUSEGRAD_INLINE void finish(const At& at, const In& /*in*/, const Value& gradient) const {
    at.store(d_input, gradient);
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
      gradient += ((widen(value) - found.pivot) - found.offset) * slopes.slope<T>(result);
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
