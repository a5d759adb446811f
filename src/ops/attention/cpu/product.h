// The own rows are transposed once, so that all four products are one loop: a number of the walked
// tile times a vector of own rows. So no head size needs padding.
#pragma once

#include "core/simd.h"
#include "ops/attention/cpu/task.h"

namespace fusegrad::attention::cpu::FUSEGRAD_ISA_NAMESPACE {

// A number for each own row.
template <class Real>
struct alignas(64) Line {
  Real of[kOwnRows];

  [[nodiscard]] FUSEGRAD_INLINE Pack<Real> load(int lane) const {
    return Stored<Real>::load(of + lane, Pack<Real>::kLanes).widen();
  }

  FUSEGRAD_INLINE void store(int lane, Pack<Real> value) {
    Stored<Real>::narrow(value).store(of + lane, Pack<Real>::kLanes);
  }
};

// out[m] (+)= the sum over k of numbers[m * m_stride + k * k_stride] * lines[k]
template <class Real>
struct Product {
  const Real* numbers;
  int m_stride;
  int k_stride;
  int terms;
  const Line<Real>* lines;
  Line<Real>* out;
  bool adds;

  // Twelve sums, two factors and a number fill the sixteen registers of AVX2.
  static constexpr int kRowsAtOnce = 6;
  static constexpr int kLanes = Pack<Real>::kLanes;

  void run(int rows, int own_rows) const {
    for (int lane = 0; lane < own_rows; lane += 2 * kLanes) {
      int m = 0;
      for (; m + kRowsAtOnce <= rows; m += kRowsAtOnce) run_block<kRowsAtOnce>(m, lane);
      if (m + 4 <= rows) m = run_block<4>(m, lane);
      if (m + 2 <= rows) m = run_block<2>(m, lane);
      if (m < rows) run_block<1>(m, lane);
    }
  }

 private:
  // A tile's terms are summed apart, which keeps a long sum's error small. Returns the next row.
  template <int kRows>
  FUSEGRAD_INLINE int run_block(int m, int lane) const {
    Pack<Real> low[kRows];
    Pack<Real> high[kRows];
    const Real* column = numbers + m * m_stride;
    for (int k = 0; k < terms; ++k, column += k_stride) {
      const Pack<Real> first = lines[k].load(lane);
      const Pack<Real> second = lines[k].load(lane + kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const Pack<Real> number = column[i * m_stride];
        low[i] = fma(number, first, low[i]);
        high[i] = fma(number, second, high[i]);
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      Line<Real>& line = out[m + i];
      line.store(lane, adds ? line.load(lane) + low[i] : low[i]);
      line.store(lane + kLanes, adds ? line.load(lane + kLanes) + high[i] : high[i]);
    }
    return m + kRows;
  }
};

}  // namespace fusegrad::attention::cpu::FUSEGRAD_ISA_NAMESPACE
