// The arithmetic of a norm and its gradient, shared by the CPU and CUDA engines.
//
// A mean is held as a pivot near it plus a small offset. Subtracting the pivot is exact for the
// values near it, so accuracy does not depend on how far a row lies from zero.
#pragma once

#include <cstdint>

#include "core/compiler.h"
#include "row/norm.h"

namespace fusegrad::row {

template <class T>
struct Moments {
  T count = 0;
  T pivot = 0;
  T offset = 0;
  // The sum of squared distances from the mean.
  T squares = 0;

  // From the sums of (value - pivot) and of its square.
  static FUSEGRAD_INLINE Moments around(T pivot, T count, T inverse_count, T sum, T squares,
                                        bool centered) {
    const T offset = centered ? sum * inverse_count : 0;
    const T spread = centered ? squares - offset * sum : squares;
    return {count, pivot, offset, spread < 0 ? 0 : spread};
  }

  template <class Other>
  [[nodiscard]] FUSEGRAD_INLINE Moments<Other> as() const {
    const auto new_pivot = static_cast<Other>(pivot + offset);
    return {static_cast<Other>(count), new_pivot, static_cast<Other>((pivot - new_pivot) + offset),
            static_cast<Other>(squares)};
  }

  // Chan, Golub and LeVeque's pairwise update.
  FUSEGRAD_INLINE void merge(const Moments& other) {
    if (other.count == 0) return;
    if (count == 0) {
      *this = other;
      return;
    }
    const T distance = (other.pivot - pivot) + (other.offset - offset);
    const T share = other.count / (count + other.count);
    offset += distance * share;
    squares += other.squares + distance * distance * count * share;
    count += other.count;
  }
};

// Maps a value's distance from the pivot to its norm.
template <class T>
struct Scaling {
  T pivot;
  T factor;
  T shift;

  static FUSEGRAD_INLINE Scaling around(T pivot, T offset, T factor) {
    return {pivot, factor, -offset * factor};
  }

  template <class Value>
  [[nodiscard]] FUSEGRAD_INLINE Value normalize(const Value& distance) const {
    return fma(distance, factor, shift);
  }
};

template <class T>
FUSEGRAD_INLINE void save_statistics(const Norm& norm, int64_t index, T mean, T variance) {
  if (norm.mean != nullptr) static_cast<T*>(norm.mean)[index] = mean;
  static_cast<T*>(norm.variance)[index] = variance;
  if (index == 0 && norm.dropout.placeholder != nullptr) *norm.dropout.placeholder = 0;
}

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

// `distance` is the source less the pivot.
template <class Program, class At, class Kept, class Value>
FUSEGRAD_INLINE void finish_forward(const Program& program, const At& at, const Kept& kept,
                                    const Value& distance,
                                    const Scaling<typename At::Real>& scaling) {
  if constexpr (!Program::kOnlyMoments) {
    program.finish(at, kept, affine(at, scaling.normalize(distance)));
  }
}

// With d = source - saved mean and g = upstream * weight: the sums of g, g * d and d. The last
// recovers what rounding took from the saved mean.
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
  Scaling<T> scaling;
  T mean_g;
  T mean_g_times_normalized;

  template <class Sum>
  static FUSEGRAD_INLINE GradientScaling from(const Norm& norm, T mean, T inverse_deviation,
                                              const GradientSums<Sum>& sums) {
    const auto inverse_width = norm.inverse_width.as<Sum>();
    const Sum offset = norm.centered ? sums.d * inverse_width : 0;
    const Sum mean_g = norm.centered ? sums.g * inverse_width : 0;
    const Sum covariance = (sums.g_times_d - offset * sums.g) * inverse_width;
    return {Scaling<T>::around(mean, static_cast<T>(offset), inverse_deviation),
            static_cast<T>(mean_g), static_cast<T>(covariance * inverse_deviation)};
  }
};

// Adds these columns' terms of the parameter gradients to `d_weight` and `d_bias`.
template <class Program, class At, class Loaded, class Value>
FUSEGRAD_INLINE void finish_backward(const Program& program, const At& at, const Loaded& loaded,
                                     const GradientScaling<typename At::Real>& row, Value& d_weight,
                                     Value& d_bias) {
  const Value normalized = row.scaling.normalize(program.source(at, loaded) - row.scaling.pivot);
  const Value upstream = program.upstream(at, loaded);
  const Value weight = weight_at(at);
  d_weight = fma(upstream, normalized, d_weight);
  d_bias = d_bias + upstream;
  // The product is rounded as it was in the sums, so a row of one column gets exactly zero.
  const Value centered_g = upstream * weight - row.mean_g;
  program.finish(at, loaded, fma(normalized, weight, bias_at(at)),
                 fma(normalized, -row.mean_g_times_normalized, centered_g) * row.scaling.factor);
}

}  // namespace fusegrad::row
