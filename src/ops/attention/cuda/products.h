// A warp's two kinds of product, on tiles in shared memory whose rows are `pitch_of` apart.
//
// `dot` gives its 16 own rows times each walked row. `mix` adds the walked rows, weighted by such
// values, to its sums. Columns from `Rows::width` to the next 32 bytes are zeros.
#pragma once

#include "ops/attention/cuda/scores.h"

namespace fusegrad::attention::gpu {

template <class T>
struct SharedRows {
  unsigned char* data;
  int width;

  [[nodiscard]] FUSEGRAD_DEVICE int pitch() const { return pitch_of(width * int{sizeof(T)}); }
  [[nodiscard]] FUSEGRAD_DEVICE int padded_bytes() const { return pitch() - 16; }
  [[nodiscard]] FUSEGRAD_DEVICE unsigned char* row(int index) const {
    return data + index * pitch();
  }

  [[nodiscard]] FUSEGRAD_DEVICE const T* at(int index, int column) const {
    return reinterpret_cast<const T*>(row(index)) + column;
  }

  // The whole block starts the copy of `count` rows. Those past the sequence's end become zeros.
  FUSEGRAD_DEVICE void load(const Rows& rows, const Sequence& sequence, int head, int first,
                            int count) const {
    if (width == 0) return;
    const auto* from = reinterpret_cast<const char*>(rows.at<T>(sequence, first, head));
    const int64_t stride = rows.row_stride * int64_t{sizeof(T)};
    const int present = sequence.length - first;
    if (rows.access_bytes == 16) return load_by<16>(from, stride, present, count);
    if (sizeof(T) > 2 || rows.access_bytes > 2) return load_by<4>(from, stride, present, count);
    if constexpr (sizeof(T) == 2) load_by<2>(from, stride, present, count);
  }

 private:
  template <int kBytes>
  FUSEGRAD_DEVICE void load_by(const char* from, int64_t stride, int present, int count) const {
    // Adjacent threads take 128 bytes of a row, or a warp takes what it can.
    constexpr int kSharers = lesser(128 / kBytes, kWarpSize);
    const int bytes = width * int{sizeof(T)};
    const int thread = cuda::unhoisted(cuda::thread_x());
    FUSEGRAD_NO_UNROLL
    for (int byte = thread % kSharers * kBytes; byte < padded_bytes(); byte += kSharers * kBytes) {
      FUSEGRAD_UNROLL_BY(4)
      for (int index = thread / kSharers; index < count; index += cuda::threads_x() / kSharers) {
        const bool reads = index < present && byte < bytes;
        const char* source = reads ? from + index * stride + byte : from;
        if constexpr (kBytes == 2) {
          *reinterpret_cast<uint16_t*>(row(index) + byte) =
              reads ? *reinterpret_cast<const uint16_t*>(source) : 0;
        } else {
          cuda::cp_async<kBytes>(row(index) + byte, source, reads);
        }
      }
    }
  }
};

// The two tiles of a `Side`, one after the other.
template <class T>
struct SharedSide {
  SharedRows<T> scoring;
  SharedRows<T> values;
  int rows;

  FUSEGRAD_DEVICE SharedSide(unsigned char* data, const Side& like, int rows)
      : scoring{data, like.scoring.width},
        values{scoring.row(rows), like.values.width},
        rows(rows) {}

  [[nodiscard]] FUSEGRAD_DEVICE unsigned char* end(bool has_values = true) const {
    return has_values ? values.row(rows) : values.data;
  }

  FUSEGRAD_DEVICE void load(const Side& side, const Sequence& sequence, int head, int first,
                            bool has_values = true) const {
    scoring.load(side.scoring, sequence, head, first, rows);
    if (has_values) values.load(side.values, sequence, head, first, rows);
  }
};

template <class Element>
struct MmaProducts {
  using T = Element;
  static constexpr int kStep = step_of(Arithmetic::kMma, sizeof(T));
  using Tile = Scores<T, kStep, false>;

  static FUSEGRAD_DEVICE void dot(const SharedRows<T>& own, const SharedRows<T>& walked,
                                  float (&dots)[kStep / 2]) {
    const int lane = cuda::thread_x() % kWarpSize;
    const unsigned char* a_row = own.row(warp_row() + lane % 16) + lane / 16 * 16;
    const unsigned char* b_row = walked.row(lane / 16 * 8 + lane % 8) + lane / 8 % 2 * 16;
    FUSEGRAD_NO_UNROLL
    for (int byte = 0; byte < own.padded_bytes(); byte += 32) {
      const cuda::Fragment a = rounded(cuda::ldmatrix(a_row + byte));
      FUSEGRAD_UNROLL
      for (int n = 0; n < kStep; n += 16) {
        const cuda::Fragment b = rounded(cuda::ldmatrix(b_row + n * walked.pitch() + byte));
        cuda::mma<T>(dots + n / 2, a, b.words[0], b.words[1]);
        cuda::mma<T>(dots + n / 2 + 4, a, b.words[2], b.words[3]);
      }
    }
  }

  template <int kCount>
  static FUSEGRAD_DEVICE void mix(const float (&weights)[kStep / 2], const SharedRows<T>& walked,
                                  int first_column, float (&sums)[kCount]) {
    // Those of one mma, in terms and so in columns between the checks of the width.
    constexpr int kTerms = 32 / sizeof(T);
    cuda::Fragment factors[kStep / kTerms];
    FUSEGRAD_UNROLL
    for (int k = 0; k < kStep; k += kTerms) factors[k / kTerms] = as_factor(weights + k / 2);
    FUSEGRAD_UNROLL
    for (int n = 0; n < 2 * kCount; n += kTerms) {
      if (first_column + n >= walked.width) break;
      FUSEGRAD_UNROLL
      for (int k = 0; k < kStep; k += kTerms) {
        add_rows(factors[k / kTerms], walked, k, first_column + n, sums + n / 2);
      }
    }
  }

 private:
  static FUSEGRAD_DEVICE cuda::Fragment rounded(cuda::Fragment fragment) {
    FUSEGRAD_UNROLL
    for (uint32_t& word : fragment.words) {
      if constexpr (sizeof(T) == 4) word = cuda::to_tf32(bit_cast<float>(word));
    }
    return fragment;
  }

  // A TF32 factor has terms t and t + 4 where a product has columns 2t and 2t + 1. The order of
  // terms is free, so `add_rows` reads the rows to match.
  static FUSEGRAD_DEVICE cuda::Fragment as_factor(const float* values) {
    if constexpr (sizeof(T) == 2) {
      return cuda::as_factor<T>(values);
    } else {
      return {{cuda::to_tf32(values[0]), cuda::to_tf32(values[2]), cuda::to_tf32(values[1]),
               cuda::to_tf32(values[3])}};
    }
  }

  static FUSEGRAD_DEVICE void add_rows(const cuda::Fragment& factor, const SharedRows<T>& walked,
                                       int row, int column, float* sums) {
    const int lane = cuda::thread_x() % kWarpSize;
    if constexpr (sizeof(T) == 2) {
      const auto b = cuda::ldmatrix<true>(walked.at(row + lane % 16, column + lane / 16 * 8));
      cuda::mma<T>(sums, factor, b.words[0], b.words[1]);
      cuda::mma<T>(sums + 4, factor, b.words[2], b.words[3]);
    } else {
      const int even = row + lane % 4 * 2;
      cuda::mma<T>(sums, factor, cuda::to_tf32(*walked.at(even, column + lane / 4)),
                   cuda::to_tf32(*walked.at(even + 1, column + lane / 4)));
    }
  }
};

template <class Element>
struct FmaProducts {
  using T = Element;
  static constexpr int kStep = step_of(Arithmetic::kFma, sizeof(T));
  using Tile = Scores<T, kStep, true>;

  static FUSEGRAD_DEVICE void dot(const SharedRows<T>& own, const SharedRows<T>& walked,
                                  T (&dots)[kStep / 2]) {
    constexpr int kRun = 16 / sizeof(T);
    using Run = cuda::Run<T, kRun>;
    FUSEGRAD_UNROLL_BY(2)
    for (int column = 0; column < own.width; column += kRun) {
      const Run rows[2]{Run::load(own.at(own_row(0), column)),
                        Run::load(own.at(own_row(2), column))};
      FUSEGRAD_UNROLL
      for (int i = 0; i < kStep / 2; ++i) {
        const Run other = Run::load(walked.at(cuda::product_column(i), column));
        FUSEGRAD_UNROLL
        for (int k = 0; k < kRun; ++k) dots[i] = std::fma(rows[i / 2 % 2][k], other[k], dots[i]);
      }
    }
  }

  // A tile's terms are summed apart, which keeps a long sum's error small.
  template <int kCount>
  static FUSEGRAD_DEVICE void mix(const T (&weights)[kStep / 2], const SharedRows<T>& walked,
                                  int first_column, T (&sums)[kCount]) {
    T rows[2][kStep];
    FUSEGRAD_UNROLL
    for (int n = 0; n < 2 * kStep; ++n) {
      const int k = n / 2;
      const int lane = cuda::thread_x() % kWarpSize / 4 * 4 + k % 8 / 2;
      rows[n % 2][k] = cuda::shuffle_from(weights[k / 8 * 4 + n % 2 * 2 + k % 2], lane);
    }
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount; i += 4) {
      const int column = first_column + cuda::product_column(i);
      if (column >= walked.width) continue;
      T parts[4]{};
      FUSEGRAD_UNROLL
      for (int k = 0; k < kStep; ++k) {
        const auto pair = cuda::Run<T, 2>::load(walked.at(k, column));
        FUSEGRAD_UNROLL
        for (int n = 0; n < 4; ++n) parts[n] = std::fma(rows[n / 2][k], pair[n % 2], parts[n]);
      }
      FUSEGRAD_UNROLL
      for (int n = 0; n < 4; ++n) sums[i + n] += parts[n];
    }
  }
};

// Calls `visit` with the products that a plan without wgmma has for that dtype.
template <class Visit>
cuda::Kernel with_products(DType dtype, Arithmetic arithmetic, Visit visit) {
  return with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    if constexpr (sizeof(T) == 2) {
      return visit(MmaProducts<T>{});
    } else if constexpr (sizeof(T) == 8) {
      return visit(FmaProducts<T>{});
    } else {
      return arithmetic == Arithmetic::kMma ? visit(MmaProducts<T>{}) : visit(FmaProducts<T>{});
    }
  });
}

}  // namespace fusegrad::attention::gpu
