// Moves rows of the problem's dtype to and from scratch memory.
#pragma once

#include <utility>

#include "ops/attention/cpu/product.h"

namespace fusegrad::attention::cpu::FUSEGRAD_ISA_NAMESPACE {

template <class Real>
struct Square {
  static constexpr int kLanes = Pack<Real>::kLanes;

  Pack<Real> rows[kLanes];

  // Exchanges the two off-diagonal blocks of each size.
  template <int kSize = kLanes / 2>
  FUSEGRAD_INLINE void transpose() {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kSize) != 0) continue;
      const Pack<Real> upper = rows[i];
      rows[i] = interleave<kSize, 0>(upper, rows[i + kSize], std::make_index_sequence<kLanes>());
      rows[i + kSize] =
          interleave<kSize, kSize>(upper, rows[i + kSize], std::make_index_sequence<kLanes>());
    }
    if constexpr (kSize > 1) transpose<kSize / 2>();
  }

 private:
  template <int kSize, int kFirst, size_t... kLane>
  static FUSEGRAD_INLINE Pack<Real> interleave(Pack<Real> a, Pack<Real> b,
                                               std::index_sequence<kLane...> /*lanes*/) {
    return Vector<Real>{((kLane & kSize) == 0 ? a : b).lanes[(kLane & ~size_t{kSize}) + kFirst]...};
  }
};

template <class T>
struct Transfers {
  using Real = Wide<T>;
  using Block = Square<Real>;
  static constexpr int kBlock = Block::kLanes;

  // A head's vectors lie too far apart for the CPU to see them coming, and it would wait for each.
  static void prefetch(const Rows rows, const Task& task, int heads, int first, int count) {
    for (int row = first; rows.data != nullptr && row < first + count; ++row) {
      for (int head = 0; head < heads; ++head) {
        const T* vector = rows.at<T>(task.sequence, row, head);
        for (int d = 0; d < rows.width; d += 64 / sizeof(T)) __builtin_prefetch(vector + d, 0, 2);
        // Or GCC finds that the function does nothing, and drops it.
        asm volatile("");
      }
    }
  }

  static void transpose(const Rows rows, const Task& task, int head, int count, Line<Real>* to) {
    for (int own = 0; rows.width > 0 && own < count; own += kBlock) {
      const T* from = rows.at<T>(task.sequence, task.first + own, head);
      for_each_vector<kBlock>(0, rows.width, [&](int64_t d, int columns) {
        Block block;
        for (int i = 0; i < kBlock && own + i < count; ++i) {
          block.rows[i] = Stored<T>::load(from + i * rows.row_stride + d, columns).widen();
        }
        block.transpose();
        for (int i = 0; i < columns; ++i) to[d + i].store(own, block.rows[i]);
      });
    }
    // The products take two vectors at a time.
    const int end = round_up(count, kBlock);
    for (int d = 0; end % (2 * kBlock) != 0 && d < rows.width; ++d) to[d].store(end, {});
  }

  static void gather(const Rows rows, const Task& task, int head, int first, int count, Real* to) {
    for (int w = 0; rows.width > 0 && w < count; ++w, to += rows.width) {
      const T* from = rows.at<T>(task.sequence, first + w, head);
      for_each_vector<kBlock>(0, rows.width, [&](int64_t d, int lanes) {
        Stored<Real>::narrow(Stored<T>::load(from + d, lanes).widen()).store(to + d, lanes);
      });
    }
  }

  static void deliver(const Line<Real>* from, Real factor, const Task& task, int head, int count,
                      const Rows rows) {
    for (int own = 0; rows.data != nullptr && own < count; own += kBlock) {
      T* to = rows.at<T>(task.sequence, task.first + own, head);
      for_each_vector<kBlock>(0, rows.width, [&](int64_t d, int columns) {
        Block block;
        for (int i = 0; i < columns; ++i) block.rows[i] = from[d + i].load(own) * factor;
        block.transpose();
        for (int i = 0; i < kBlock && own + i < count; ++i) {
          Stored<T>::narrow(block.rows[i]).store(to + i * rows.row_stride + d, columns);
        }
      });
    }
  }
};

}  // namespace fusegrad::attention::cpu::FUSEGRAD_ISA_NAMESPACE
