// The arithmetic of var_mean, and its programs for reductions along rows.
#pragma once

#include <cstdint>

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
    const Sum center = count.as<Sum>() == 0 ? found.squares / found.count : found.mean();
    const Sum scaled = count.as<Sum>() == 0 ? center : found.squares * inverse_divisor.as<Sum>();
    const Sum spread = found.frame.unscaled(found.frame.unscaled(scaled));
    static_cast<T*>(var)[index] = narrow<T>(static_cast<Real>(spread));
    static_cast<T*>(mean)[index] = narrow<T>(static_cast<Real>(center));
  }
};

struct AlongRows : row::ForwardProgram {
  static constexpr bool kMayDrop = false;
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
  static constexpr bool kMayDrop = false;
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
    const Real slope = found.frame.unscaled(slopes.slope<T>(row));
    return {slope, slopes.at_mean<T>(row) - found.offset * slope};
  }

  template <class At, class In, class Value>
  FUSEGRAD_INLINE void finish(const At& at, const In& /*in*/, const Value& gradient) const {
    at.store(d_input, gradient);
  }
};

}  // namespace fusegrad::var_mean
