// What the tensor-core kernels share: their shared memory's head, and their stores.
#pragma once

#include "core/cuda/run.h"
#include "core/cuda/tiles.h"
#include "ops/matmul/tiled/kernels.h"

namespace fusegrad::matmul::tiled {

// It follows the tiles.
struct Control {
  cuda::Ones ones;
  cuda::TileBarrier filled[kMaxStages];
  cuda::TileBarrier emptied[kMaxStages];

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
    cuda::publish_to_engines();
    cuda::sync_block();
  }
};

static_assert(sizeof(Control) + 1024 <= kSpareBytes && sizeof(cuda::Tile) == kTileBytes);

// Goes round a ring of stages.
struct Turn {
  int stage = 0;
  int round = 0;

  FUSEGRAD_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    ++round;
  }
};

template <class T, int kCount>
FUSEGRAD_DEVICE void store_part(const Parts& parts, int split, int64_t offset,
                                const float (&values)[kCount]) {
  offset += split * parts.stride;
  if (parts.are_floats) {
    cuda::Run<float, kCount>::rounded(values).store(static_cast<float*>(parts.data) + offset);
  } else {
    cuda::Run<T, kCount>::rounded(values).store(static_cast<T*>(parts.data) + offset);
  }
}

// For a product with `cuda::Ones`, all of whose columns are the same.
template <class T>
FUSEGRAD_DEVICE void store_row_sums(const Parts& parts, int split, int first_row, int rows,
                                    const float (&sums)[4]) {
  FUSEGRAD_UNROLL
  for (int i = 0; i < 4; i += 2) {
    const int row = first_row + cuda::product_row(i);
    if (cuda::product_column(i) == 0 && row < rows) store_part<T>(parts, split, row, {sums[i]});
  }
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
