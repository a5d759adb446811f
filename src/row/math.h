// The arithmetic of a norm and its gradient, shared by the CPU and CUDA engines.
#pragma once

#include <cstdint>
#include <limits>

#include "core/compiler.h"
#include "row/moments.h"
#include "row/norm.h"

namespace fusegrad::row {

// Maps a value's distance in some frame to its norm.
template <class T>
struct Scaling {
  T factor;
  T shift;

  static FUSEGRAD_INLINE Scaling around(T offset, T factor) { return {factor, -offset * factor}; }

  template <class Value>
  [[nodiscard]] FUSEGRAD_INLINE Value normalize(const Value& distance) const {
    return fma(distance, factor, shift);
  }
};

// Maps the value itself. It takes half of every distance, which cannot overflow either, and unlike
// the frame's own scale needs no register.
template <class T>
class SourceScaling {
 public:
  FUSEGRAD_INLINE SourceScaling(Frame<T> frame, Scaling<T> scaling)
      : half_pivot_(frame.unscaled(frame.pivot * T{0.5})),
        of_halves_{scaling.factor * (2 * frame.scale), scaling.shift} {}

  template <class Value>
  [[nodiscard]] FUSEGRAD_INLINE Value normalize(const Value& source) const {
    return of_halves_.normalize(fma(source, T{0.5}, -half_pivot_));
  }

  [[nodiscard]] FUSEGRAD_INLINE T inverse_deviation() const { return of_halves_.factor * T{0.5}; }

 private:
  T half_pivot_;
  Scaling<T> of_halves_;
};

// Saves a row's statistics as `Real`, if `saves`, and returns its variance plus eps in the unit of
// its frame. A variance that `Real` cannot hold is saved as minus its square root.
template <class Real, class T>
FUSEGRAD_INLINE T record_statistics(const Norm& norm, int64_t index, bool saves,
                                    const Moments<T>& moments) {
  const T variance = moments.squares * norm.inverse_width.as<T>();
  // A row of no columns has the variance NaN, and its mean follows.
  T mean = norm.width == 0 ? variance : moments.frame.pivot + moments.offset;
  T saved = variance;
  T padded = variance + norm.eps.as<T>();
  if (moments.frame.scale != 1) [[unlikely]] {
    constexpr T kGrow = 1 / T{kShrink<Real>};
    mean *= kGrow;
    saved = variance * kGrow * kGrow;
    if (saved > kLargest<Real> && variance <= kLargest<T>) {
      saved = -lesser<T>(square_root(variance) * kGrow, kLargest<Real>);
    }
    // Shrunk, eps may vanish, and a row of equal values still needs it.
    padded = greater<T>(variance + norm.eps.as<T>() * kShrink<Real> * kShrink<Real>,
                        std::numeric_limits<Real>::min());
  }
  if (saves) {
    if (norm.mean != nullptr) static_cast<Real*>(norm.mean)[index] = static_cast<Real>(mean);
    static_cast<Real*>(norm.variance)[index] = static_cast<Real>(saved);
    if (index == 0 && norm.dropout.placeholder != nullptr) *norm.dropout.placeholder = 0;
  }
  return padded;
}

// What backward makes of a row's saved statistics.
template <class Real>
struct SavedStatistics {
  Real mean = 0;
  Real variance = 1;

  static FUSEGRAD_INLINE SavedStatistics of(const Norm& norm, int64_t index, bool exists = true) {
    return {exists && norm.centered ? static_cast<const Real*>(norm.mean)[index] : 0,
            exists ? static_cast<const Real*>(norm.variance)[index] : 1};
  }

  // Large distances are shrunk too, since backward sums their products with the gradient.
  [[nodiscard]] FUSEGRAD_INLINE Frame<Real> frame() const {
    constexpr auto kLargeVariance = static_cast<Real>(sizeof(Real) == 4 ? 0x1p100 : 0x1p900);
    const Real scale = variance < 0 || variance > kLargeVariance ? kShrink<Real> : 1;
    return {mean * scale, scale};
  }

  // The variance plus eps, in the unit of that frame.
  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE T padded_variance(const Norm& norm) const {
    const T scale = frame().scale;
    const T scaled = (variance + norm.eps.as<T>()) * scale;
    return scaled * (variance < 0 ? scaled : scale);
  }
};

template <class At>
FUSEGRAD_INLINE typename At::Value parameter_at(const At& at, const Parameter& parameter,
                                                typename At::Real if_absent) {
  if (parameter.element_bytes == At::kElementBytes)
    return at.widen(at.load_parameter(Rows{parameter.data}));
  if (At::kElementBytes > 2 || parameter.element_bytes == 0) return if_absent;
  return at.widen(at.load_parameter(WideRows{parameter.data}));
}

template <class At, class Value>
FUSEGRAD_INLINE Value with_offset(const At& at, const Value& weight) {
  const auto offset = at.norm.weight_offset.template as<typename At::Real>();
  return offset == 0 ? weight : weight + offset;
}

template <class At>
FUSEGRAD_INLINE typename At::Value weight_at(const At& at) {
  return with_offset(at, parameter_at(at, at.weight(), 1));
}

template <class At>
FUSEGRAD_INLINE typename At::Value bias_at(const At& at) {
  return parameter_at(at, at.bias(), 0);
}

template <class At, class Value>
FUSEGRAD_INLINE Value affine(const At& at, const Value& normalized) {
  // With no branch between them, the commonest parameters' loads wait at the same time.
  if (at.weight().element_bytes == At::kElementBytes &&
      at.bias().element_bytes == At::kElementBytes) {
    const auto weight = at.load_parameter(Rows{at.weight().data});
    const auto bias = at.load_parameter(Rows{at.bias().data});
    return fma(normalized, with_offset(at, at.widen(weight)), at.widen(bias));
  }
  return fma(normalized, weight_at(at), bias_at(at));
}

template <class Program, class At, class Kept, class Value>
FUSEGRAD_INLINE void finish_forward(const Program& program, const At& at, const Kept& kept,
                                    const Value& normalized) {
  if constexpr (!Program::kOnlyMoments) program.finish(at, kept, affine(at, normalized));
}

// With d = the source's distance from the saved mean and g = upstream * weight: the sums of g, g *
// d and d. The last recovers what rounding took from the saved mean.
template <class T>
struct GradientSums {
  T g = 0;
  T g_times_d = 0;
  T d = 0;

  FUSEGRAD_INLINE void operator+=(const GradientSums& other) {
    g += other.g;
    g_times_d += other.g_times_d;
    d += other.d;
  }
};

template <class T>
struct GradientScaling {
  SourceScaling<T> scaling;
  T mean_g;
  T mean_g_times_normalized;

  // The sums and the inverse deviation are in the frame's unit.
  template <class Sum>
  static FUSEGRAD_INLINE GradientScaling from(const Norm& norm, Frame<T> frame, T inverse_deviation,
                                              const GradientSums<Sum>& sums) {
    const auto inverse_width = norm.inverse_width.as<Sum>();
    const Sum offset = norm.centered ? sums.d * inverse_width : 0;
    const Sum mean_g = norm.centered ? sums.g * inverse_width : 0;
    const Sum covariance = (sums.g_times_d - offset * sums.g) * inverse_width;
    return {{frame, Scaling<T>::around(static_cast<T>(offset), inverse_deviation)},
            static_cast<T>(mean_g),
            static_cast<T>(covariance * inverse_deviation)};
  }
};

// Adds these columns' terms of the parameter gradients to `d_weight` and `d_bias`.
template <class Program, class At, class Loaded, class Value>
FUSEGRAD_INLINE void finish_backward(const Program& program, const At& at, const Loaded& loaded,
                                     const GradientScaling<typename At::Real>& row, Value& d_weight,
                                     Value& d_bias) {
  const Value normalized = row.scaling.normalize(program.source(at, loaded));
  const Value upstream = program.upstream(at, loaded);
  const Value weight = weight_at(at);
  d_weight = fma(upstream, normalized, d_weight);
  d_bias = d_bias + upstream;
  // The product is rounded as it was in the sums, so a row of one column gets exactly zero.
  const Value centered_g = upstream * weight - row.mean_g;
  program.finish(
      at, loaded, fma(normalized, weight, bias_at(at)),
      fma(normalized, -row.mean_g_times_normalized, centered_g) * row.scaling.inverse_deviation());
}

}  // namespace fusegrad::row
