// What the tensor-core kernels share: their shared memory's head, and their stores.
#pragma once

#include "core/cuda/run.h"
#include "core/cuda/tiles.h"
#include "ops/matmul/tiled/kernels.h"

namespace fusegrad::matmul::tiled {

// It follows the tiles.
struct Control {
  cuda::Ones ones;
  cuda::MBarrier filled[kMaxStages];
  cuda::MBarrier emptied[kMaxStages];

  // The whole block calls it. A stage is emptied by `readers` arrivals.
  template <class T>
  FUSEGRAD_DEVICE void open(int readers) {
    constexpr int kWords = sizeof(ones) / 4;
    for (int i = cuda::thread_x(); i < kWords; i += cuda::threads_x()) {
      ones.words[i] = cuda::pack_halves<T>(1, 1);
    }
    if (cuda::thread_x() < kMaxStages) {
      filled[cuda::thread_x()].open(1);
      emptied[cuda::thread_x()].open(readers);
    }
    cuda::fence_async_proxy();
    cuda::sync_block();
  }
};

static_assert(sizeof(Control) + 1024 <= kSpareBytes && sizeof(cuda::Tile) == kTileBytes);

using cuda::Turn;

// What remains of a result from a group's first row and column.
struct Window {
  int rows;
  int columns;
  int64_t row_stride;
  int64_t column_stride;
  bool has_aligned_pairs;
};

template <class Out, int kAccess, int kCount>
FUSEGRAD_DEVICE void store_window(Out* origin, const Window& window, const float (&sums)[kCount]) {
  const int columns = window.columns - cuda::product_column(0);
  const int64_t step = (kAccess == 2 ? 1 : window.column_stride) * int64_t{sizeof(Out)};
  FUSEGRAD_UNROLL
  for (int half = 0; half < 4; half += 2) {
    const int row = cuda::product_row(half);
    if (row >= window.rows) continue;
    auto* first =
        reinterpret_cast<char*>(origin + row * window.row_stride) + cuda::product_column(0) * step;
    FUSEGRAD_UNROLL
    for (int column = 0; column < 2 * kCount; column += 8) {
      FUSEGRAD_UNROLL
      for (int i = 0; i < 2; i += kAccess) {
        float values[kAccess];
        for (int j = 0; j < kAccess; ++j) values[j] = sums[column / 2 + half + i + j];
        if (column + i >= columns) continue;
        cuda::Run<Out, kAccess>::rounded(values).store(
            reinterpret_cast<Out*>(first + (column + i) * step));
      }
    }
  }
}

template <class T, int kCount>
FUSEGRAD_DEVICE void store_product(const Parts& parts, int split, int64_t offset,
                                   const Window& window, const float (&sums)[kCount]) {
  const auto store_as = [&](auto* data) {
    using Out = std::remove_pointer_t<decltype(data)>;
    Out* origin = cuda::advance(data, (offset + split * parts.stride) * int64_t{sizeof(Out)});
    window.has_aligned_pairs ? store_window<Out, 2>(origin, window, sums)
                             : store_window<Out, 1>(origin, window, sums);
  };
  parts.are_floats ? store_as(static_cast<float*>(parts.data))
                   : store_as(static_cast<T*>(parts.data));
}

// For a product with `cuda::Ones`, all of whose columns are the same.
template <class T>
FUSEGRAD_DEVICE void store_row_sums(const Parts& parts, int split, int first_row, int rows,
                                    const float (&sums)[4]) {
  store_product<T>(parts, split, first_row, {rows - first_row, 1, 1, 1, false}, sums);
}

// Calls `visit` with a zero of the 16-bit type, and the two flags as constants.
template <class Visit>
cuda::Kernel with_layout(DType dtype, bool first, bool second, Visit visit) {
  const auto with_flag = [](bool flag, auto next) {
    return flag ? next(std::true_type{}) : next(std::false_type{});
  };
  return with_flag(first, [&](auto one) {
    return with_flag(second, [&](auto other) {
      return dtype == DType::kFloat16 ? visit(Float16{}, one, other)
                                      : visit(BFloat16{}, one, other);
    });
  });
}

}  // namespace fusegrad::matmul::tiled
