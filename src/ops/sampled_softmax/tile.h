// A block's tile of a matrix product, on any GPU from sm_80 on.
//
// Its eight warps lie two down and four across. They multiply 128 bytes of terms from shared memory
// while the next are copied there.
#pragma once

#include "core/cuda/mma.h"
#include "core/cuda/run.h"
#include "ops/sampled_softmax/products.h"

namespace fusegrad::sampled_softmax::gpu {

inline constexpr int kTileThreads = 256;

// Whether a factor's rows in memory are lines of the result or terms of the sum.
enum class Major : uint8_t { kLines, kTerms };

// `lines` of it exist. It starts at the tile's first line and the task's first term.
template <class T>
struct Factor {
  const T* data;
  int64_t pitch;
  int lines;
};

// A factor's share of one step, in shared memory. The pitches avoid bank conflicts.
template <class T, Major kMajor>
struct Stage {
  static constexpr int kSide = tile_side(sizeof(T));
  static constexpr int kRun = 16 / sizeof(T);
  static constexpr int kDepth = 8 * kRun;
  static constexpr bool kByLines = kMajor == Major::kLines;
  static constexpr int kPitch = kByLines ? kDepth + kRun : kSide + (sizeof(T) == 8 ? 4 : 8);
  static constexpr int kElements = kSide * (kDepth + kRun);

  T* data;

  [[nodiscard]] FUSEGRAD_DEVICE T* at(int line, int term) const {
    return data + (kByLines ? line * kPitch + term : term * kPitch + line);
  }

  // Of 16 lines and 32 bytes of terms. The first factor of an mma has the matrices of the first 16
  // bytes first; for the second, those of the first 8 lines come first.
  template <bool kIsSecond>
  [[nodiscard]] FUSEGRAD_DEVICE cuda::Fragment fragment(int line, int term) const {
    const int lane = cuda::thread_x() % kWarpSize;
    const auto line_of = [&](int matrix) {
      return line + (kIsSecond ? matrix / 2 : matrix % 2) * 8;
    };
    const auto term_of = [&](int matrix) {
      return term + (kIsSecond ? matrix % 2 : matrix / 2) * kRun;
    };
    if constexpr (kByLines) {
      return cuda::ldmatrix(at(line_of(lane / 8) + lane % 8, term_of(lane / 8)));
    } else if constexpr (sizeof(T) == 2) {
      return cuda::ldmatrix<true>(at(line_of(lane / 8), term_of(lane / 8) + lane % 8));
    } else {
      const auto word = [&](int matrix) {
        return bit_cast<uint32_t>(*at(line_of(matrix) + lane / 4, term_of(matrix) + lane % 4));
      };
      return {{word(0), word(1), word(2), word(3)}};
    }
  }
};

// A thread's share of copying a factor, step by step. What does not exist becomes zeros.
template <class T, Major kMajor>
class Copier {
 public:
  using Shape = Stage<T, kMajor>;
  static constexpr int kSharers = (Shape::kByLines ? Shape::kDepth : Shape::kSide) / Shape::kRun;

  static FUSEGRAD_DEVICE int row() { return cuda::thread_x() / kSharers; }

  // The thread's first row goes to that `place` in a stage.
  FUSEGRAD_DEVICE Copier(Factor<T> factor, int place)
      : source_(cuda::advance(factor.data, (row() * factor.pitch + column()) * kBytes)),
        pitch_(factor.pitch),
        lines_(factor.lines - (Shape::kByLines ? row() : column())),
        offset_(place * Shape::kPitch + column()) {}

  // That many `terms` are left.
  FUSEGRAD_DEVICE void start(T* stage, int terms) {
    constexpr int kRowsAtOnce = kTileThreads / kSharers;
    const int rows =
        Shape::kByLines ? (column() < terms ? lines_ : 0) : (lines_ > 0 ? terms - row() : 0);
    const T* from = source_;
    FUSEGRAD_UNROLL
    for (int i = 0; i < (Shape::kByLines ? Shape::kSide : Shape::kDepth); i += kRowsAtOnce) {
      cuda::cp_async<16>(stage + offset_ + i * Shape::kPitch, from, i < rows);
      from = cuda::advance(from, kRowsAtOnce * pitch_ * kBytes);
    }
    source_ = Shape::kByLines ? cuda::advance(source_, Shape::kDepth * kBytes) : from;
  }

 private:
  static constexpr int64_t kBytes = sizeof(T);

  static FUSEGRAD_DEVICE int column() { return cuda::thread_x() % kSharers * Shape::kRun; }

  const T* source_;
  int64_t pitch_;
  int lines_;
  int offset_;
};

// A thread's sums, laid out as the tensor cores leave them whether or not they are used.
template <class T, bool kOnTensorCores>
class Tile {
 public:
  using Real = Wide<T>;
  static constexpr int kSide = tile_side(sizeof(T));
  // A thread has that many rows, and as many columns.
  static constexpr int kCount = kSide / 16;
  static constexpr int kSharedBytes = 4 * Stage<T, Major::kLines>::kElements * sizeof(T);

  static FUSEGRAD_DEVICE int warp_row() { return cuda::thread_x() / (4 * kWarpSize) * (kSide / 2); }
  static FUSEGRAD_DEVICE int warp_column() {
    return cuda::thread_x() / kWarpSize % 4 * (kSide / 4);
  }
  static FUSEGRAD_DEVICE int row(int i) {
    return warp_row() + i * 8 + cuda::thread_x() % kWarpSize / 4;
  }
  static FUSEGRAD_DEVICE int column(int j) {
    return warp_column() + j / 2 * 8 + cuda::thread_x() % 4 * 2 + j % 2;
  }
  // Where `b` lies by lines, they are shuffled so that a thread's columns are adjacent, from here.
  static FUSEGRAD_DEVICE int first_column() {
    return warp_column() + cuda::thread_x() % 4 * kCount;
  }

  FUSEGRAD_DEVICE Real& operator()(int i, int j) { return sums_[i / 2][j / 2][i % 2 * 2 + j % 2]; }

  template <Major kOfA, Major kOfB>
  FUSEGRAD_DEVICE void multiply(Factor<T> a, Factor<T> b, int terms) {
    using A = Stage<T, kOfA>;
    using B = Stage<T, kOfB>;
    T* const stages = reinterpret_cast<T*>(cuda::shared_memory());
    const int line = Copier<T, kOfB>::row();
    const int j = line % kCount;
    const int shuffled = line - line % (4 * kCount) + j / 2 * 8 + line / kCount % 4 * 2 + j % 2;
    Copier<T, kOfA> of_a(a, Copier<T, kOfA>::row());
    Copier<T, kOfB> of_b(b, B::kByLines ? shuffled : line);
    const auto load = [&](int offset, int left) {
      of_a.start(stages + offset, left);
      of_b.start(stages + offset + A::kElements, left);
    };
    if (terms > 0) load(0, terms);
    FUSEGRAD_NO_UNROLL
    for (int offset = 0; terms > 0; terms -= A::kDepth, offset = 2 * A::kElements - offset) {
      cuda::cp_async_wait();
      cuda::sync_block();
      if (terms > A::kDepth) load(2 * A::kElements - offset, terms - A::kDepth);
      add(A{stages + offset}, B{stages + offset + A::kElements});
    }
  }

 private:
  template <class A, class B>
  FUSEGRAD_DEVICE void add(const A& a, const B& b) {
    if constexpr (kOnTensorCores) {
      FUSEGRAD_UNROLL
      for (int term = 0; term < A::kDepth; term += 2 * A::kRun) {
        const cuda::Fragment columns[2]{b.template fragment<true>(warp_column(), term),
                                        b.template fragment<true>(warp_column() + 16, term)};
        FUSEGRAD_UNROLL
        for (int i = 0; i < kCount / 2; ++i) {
          const cuda::Fragment rows = a.template fragment<false>(warp_row() + 16 * i, term);
          FUSEGRAD_UNROLL
          for (int j = 0; j < kCount / 2; ++j) {
            const uint32_t* words = columns[j / 2].words + j % 2 * 2;
            cuda::mma<T>(sums_[i][j], rows, words[0], words[1]);
          }
        }
      }
    } else {
      FUSEGRAD_UNROLL_BY(2)
      for (int term = 0; term < A::kDepth; term += 2) add_two_terms(a, b, term);
    }
  }

  template <class A, class B>
  FUSEGRAD_DEVICE void add_two_terms(const A& a, const B& b, int term) {
    using Two = cuda::Run<T, 2>;
    // By two columns and two terms, in the order that they have in memory.
    Two columns[kCount];
    FUSEGRAD_UNROLL
    for (int j = 0; j < kCount; ++j) {
      columns[j] =
          Two::load(B::kByLines ? b.at(column(j), term) : b.at(column(j - j % 2), term + j % 2));
    }
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Two own = A::kByLines ? Two::load(a.at(row(i), term))
                                  : Two{{*a.at(row(i), term), *a.at(row(i), term + 1)}};
      FUSEGRAD_UNROLL
      for (int n = 0; n < 2 * kCount; ++n) {
        const int k = n / kCount;
        const int j = n % kCount;
        const T other = B::kByLines ? columns[j][k] : columns[j - j % 2 + k][j % 2];
        (*this)(i, j) = std::fma(own[k], other, (*this)(i, j));
      }
    }
  }

  Real sums_[kCount / 2][kCount / 2][4]{};
};

}  // namespace fusegrad::sampled_softmax::gpu
