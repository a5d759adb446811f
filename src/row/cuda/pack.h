// A thread's eight columns, as values and as they are stored.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/cuda/run.h"
#include "core/floats.h"
#include "row/plan.h"

namespace fusegrad::row::gpu {

template <class T, int kSize = kPackSize>
struct Pack {
  T values[kSize];

  FUSEGRAD_INLINE Pack(T value = 0) {
    for (T& each : values) each = value;
  }

  template <class Make>
  static FUSEGRAD_INLINE Pack generate(Make make) {
    Pack pack;
    for (int i = 0; i < kSize; ++i) pack.values[i] = make(i);
    return pack;
  }

  FUSEGRAD_INLINE T operator[](int i) const { return values[i]; }

  friend FUSEGRAD_INLINE Pack operator+(const Pack& a, const Pack& b) {
    return generate([&](int i) { return a[i] + b[i]; });
  }
  friend FUSEGRAD_INLINE Pack operator-(const Pack& a, const Pack& b) {
    return generate([&](int i) { return a[i] - b[i]; });
  }
  friend FUSEGRAD_INLINE Pack operator*(const Pack& a, const Pack& b) {
    return generate([&](int i) { return a[i] * b[i]; });
  }
  friend FUSEGRAD_INLINE Pack fma(const Pack& a, const Pack& b, const Pack& c) {
    return generate([&](int i) { return std::fma(a[i], b[i], c[i]); });
  }

  FUSEGRAD_INLINE void add_to(T& sum) const {
    for (const T value : values) sum += value;
  }

  FUSEGRAD_INLINE void add_products_to(T& sum, const Pack& other) const {
    for (int i = 0; i < kSize; ++i) sum = std::fma(values[i], other[i], sum);
  }
};

// A pack as runs of `kAccess` adjacent elements. Adjacent 16-bit floats share a register.
template <class T, int kAccess, int kSize = kPackSize>
struct Stored {
  static constexpr int kRuns = kSize / kAccess;
  static constexpr int kPerWord = sizeof(T) == 2 && kAccess > 1 ? 2 : 1;
  static constexpr int kRunWords = kAccess / kPerWord;
  using Word = std::conditional_t<sizeof(T) == 2, uint32_t, T>;

  Word words[kRuns * kRunWords];

  FUSEGRAD_DEVICE void load_run(int run, const T* from) {
    const Run loaded = Run::load(from);
    for (int i = 0; i < kRunWords; ++i) words[run * kRunWords + i] = loaded.words[i];
  }

  FUSEGRAD_DEVICE void store_run(int run, T* to) const {
    Run stored;
    for (int i = 0; i < kRunWords; ++i) stored.words[i] = words[run * kRunWords + i];
    stored.store(to);
  }

  [[nodiscard]] FUSEGRAD_DEVICE Pack<Wide<T>, kSize> widen() const {
    Pack<Wide<T>, kSize> pack;
    for (int i = 0; i < kSize; ++i) {
      if constexpr (sizeof(T) == 2) {
        pack.values[i] = cuda::unpack_half<T>(words[i / kPerWord], i % kPerWord);
      } else {
        pack.values[i] = words[i];
      }
    }
    return pack;
  }

  static FUSEGRAD_DEVICE Stored narrow(const Pack<Wide<T>, kSize>& pack) {
    Stored stored;
    for (int i = 0; i < kSize; i += kPerWord) {
      if constexpr (sizeof(T) == 2) {
        stored.words[i / kPerWord] = cuda::pack_halves<T>(pack[i], pack[i + kPerWord - 1]);
      } else {
        stored.words[i] = pack[i];
      }
    }
    return stored;
  }

 private:
  using Run = cuda::Run<T, kAccess>;
};

// Any bundle of Stored values and mask bits, as the registers that hold it.
template <class Bundle>
struct Words {
  static constexpr int kCount = sizeof(Bundle) / 4;
  uint32_t words[kCount];
};

// Makes the compiler derive values from `bundle` afresh, rather than keep them in registers.
template <class Bundle>
FUSEGRAD_DEVICE void forget_derived(Bundle& bundle) {
  auto raw = bit_cast<Words<Bundle>>(bundle);
  for (uint32_t& word : raw.words) cuda::forget(word);
  bundle = bit_cast<Bundle>(raw);
}

}  // namespace fusegrad::row::gpu
