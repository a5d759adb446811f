// The activations and their slopes, for a GPU's numbers and a CPU's vectors alike.
//
// `Math` has the type `Real`, and exp, reciprocal, magnitude, at_most and by_sign.
// If `Math::kHasErf`, it has erf too.
#pragma once

#include <cmath>
#include <numbers>

#include "ops/gated/pass.h"

namespace fusegrad::gated {

template <class Value>
FUSEGRAD_INLINE Value multiply_add(Value a, Value b, Value c) {
  using std::fma;
  return fma(a, b, c);
}

// Each activation is x times a share that rises from 0 to 1.
template <class Value>
struct Share {
  Value value;
  Value slope;
};

// From exp(-|z|), so that nothing overflows, and the slope does not cancel in either tail.
template <class Math, class Value>
FUSEGRAD_INLINE Share<Value> sigmoid(Value z) {
  const Value decay = Math::exp(Value(-1) * Math::magnitude(z));
  const Value larger = Math::reciprocal(decay + Value(1));
  const Value smaller = decay * larger;
  return {Math::by_sign(z, smaller, larger), smaller * larger};
}

// (1 + tanh(u)) / 2 is sigmoid(2 u).
template <class Math, class Value>
FUSEGRAD_INLINE Share<Value> sigmoid_of_cubic(Value x) {
  using Real = typename Math::Real;
  constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  constexpr double kCubic = 0.044715 * kLinear;
  // Beyond this the share is exactly 0 or 1, and its slope of 0 must not meet an infinity.
  const Value square = Math::at_most(x * x, 1e4F);
  const Value linear = static_cast<Real>(kLinear);
  const Share<Value> of_cubic =
      sigmoid<Math>(x * multiply_add<Value>(square, static_cast<Real>(kCubic), linear));
  return {of_cubic.value,
          of_cubic.slope * multiply_add<Value>(square, static_cast<Real>(3 * kCubic), linear)};
}

// The normal distribution's mass beyond |x|, over exp(-x² / 2). The coefficients minimise the
// greatest relative error up to |x| = 13.4, where float32 ends. It is 4e-8.
template <class Math, class Value>
FUSEGRAD_INLINE Value scaled_tail(Value x) {
  const Value t = Math::reciprocal(multiply_add<Value>(Math::magnitude(x), 0.2671875F, 1.0F));
  Value sum = multiply_add<Value>(t, 0.0300635528F, -0.136544228F);
  sum = multiply_add<Value>(sum, t, 0.196390659F);
  sum = multiply_add<Value>(sum, t, -0.0947810486F);
  sum = multiply_add<Value>(sum, t, 0.123915575F);
  sum = multiply_add<Value>(sum, t, 0.0658909529F);
  sum = multiply_add<Value>(sum, t, 0.102187835F);
  sum = multiply_add<Value>(sum, t, 0.1062705F);
  return multiply_add<Value>(sum, t, 0.1066062F) * t;
}

// Without erf, the share and its slope take one exponential between them.
template <class Math, class Value>
FUSEGRAD_INLINE Share<Value> normal_distribution(Value x) {
  using Real = typename Math::Real;
  constexpr auto kHalfRoot = static_cast<Real>(std::numbers::sqrt2 / 2);
  constexpr auto kPeak = static_cast<Real>(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
  const Value bell = Math::exp(x * Real{-0.5} * x);
  if constexpr (Math::kHasErf) {
    return {multiply_add<Value>(Math::erf(x * kHalfRoot), Real{0.5}, Real{0.5}), bell * kPeak};
  } else {
    const Value tail = scaled_tail<Math>(x) * bell;
    return {Math::by_sign(x, tail, Value(1) - tail), bell * kPeak};
  }
}

template <class Value>
struct Activated {
  Value value;
  Value slope;
};

template <Activation kActivation, class Math, class Value>
FUSEGRAD_INLINE Activated<Value> activate(Value x) {
  Share<Value> share;
  if constexpr (kActivation == Activation::kSilu) share = sigmoid<Math>(x);
  if constexpr (kActivation == Activation::kGelu) share = normal_distribution<Math>(x);
  if constexpr (kActivation == Activation::kGeluTanh) share = sigmoid_of_cubic<Math>(x);
  return {x * share.value, multiply_add<Value>(x, share.slope, share.value)};
}

}  // namespace fusegrad::gated
