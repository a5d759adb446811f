// Attributes for code that the host compiler and nvcc share.
#pragma once

// Forced inlining also keeps one instruction set's copy of a function from being linked into
// another's kernels.
#ifdef __CUDACC__
#define FUSEGRAD_INLINE __host__ __device__ __forceinline__
#else
#define FUSEGRAD_INLINE inline __attribute__((always_inline))
#endif

namespace fusegrad {

#ifdef FUSEGRAD_WITH_CUDA
inline constexpr bool kCudaBuilt = true;
#else
inline constexpr bool kCudaBuilt = false;
#endif

template <class T>
FUSEGRAD_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
FUSEGRAD_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min is neither device code nor certain to be inlined.
template <class T>
FUSEGRAD_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
FUSEGRAD_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// std::sqrt and std::abs are not certain to be inlined, so instruction sets could share a copy.
FUSEGRAD_INLINE float square_root(float value) { return __builtin_sqrtf(value); }
FUSEGRAD_INLINE double square_root(double value) { return __builtin_sqrt(value); }
FUSEGRAD_INLINE float magnitude(float value) { return __builtin_fabsf(value); }
FUSEGRAD_INLINE double magnitude(double value) { return __builtin_fabs(value); }

}  // namespace fusegrad
