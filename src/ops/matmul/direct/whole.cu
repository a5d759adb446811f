// Batches of tiny matrices that lie back to back. However odd their sizes, a block moves its run of
// them 16 bytes at a time, and multiplies them in shared memory.
#include <cmath>

#include "core/cuda/mma.h"
#include "core/cuda/run.h"
#include "core/divisor.h"
#include "ops/matmul/direct/pass.h"

namespace fusegrad::matmul::direct {
namespace {

// Counts and strides of elements.
struct Whole {
  struct Side {
    int size;
    // In its operand, and in c.
    int stride;
    int c_stride;
  };

  const void* a;
  const void* b;
  void* c;
  int64_t batch;
  int per_block;
  Side m;
  Side n;
  int k;
  int a_k_stride;
  int b_k_stride;
  // Of one matrix, and of one row of them.
  Divisor tiles;
  Divisor row_tiles;
};

// `move` takes the first index of 16 bytes, and `move_one` that of each element after the last.
template <class T, class Move, class MoveOne>
FUSEGRAD_DEVICE void share_out(int elements, Move move, MoveOne move_one) {
  constexpr int kAccess = 16 / sizeof(T);
  const int wide = elements & -kAccess;
  FUSEGRAD_NO_UNROLL
  for (int i = cuda::thread_x() * kAccess; i < wide; i += kThreads * kAccess) move(i);
  if (wide + cuda::thread_x() < elements) move_one(wide + cuda::thread_x());
}

template <class T>
FUSEGRAD_DEVICE void fetch(T* to, const T* from, int elements) {
  share_out<T>(
      elements, [&](int i) { cuda::cp_async<16>(to + i, from + i); },
      [&](int i) { to[i] = from[i]; });
}

// A tile that overhangs its matrix repeats the last row or column, and stores it only once.
template <class T>
FUSEGRAD_DEVICE void multiply_tile(const Whole& pass, const T* a, const T* b, T* c, int row,
                                   int column) {
  using One = cuda::Run<T, 1>;
  const T* rows[kWholeTile];
  const T* columns[kWholeTile];
  for (int i = 0; i < kWholeTile; ++i) {
    rows[i] = &a[lesser(row + i, pass.m.size - 1) * pass.m.stride];
    columns[i] = &b[lesser(column + i, pass.n.size - 1) * pass.n.stride];
  }
  Wide<T> sums[kWholeTile][kWholeTile]{};
  FUSEGRAD_UNROLL_BY(2)
  for (int k = 0; k < pass.k; ++k) {
    Wide<T> of_b[kWholeTile];
    for (int j = 0; j < kWholeTile; ++j) of_b[j] = One::load(&columns[j][k * pass.b_k_stride])[0];
    for (int i = 0; i < kWholeTile; ++i) {
      const Wide<T> of_a = One::load(&rows[i][k * pass.a_k_stride])[0];
      for (int j = 0; j < kWholeTile; ++j) sums[i][j] = std::fma(of_a, of_b[j], sums[i][j]);
    }
  }
  FUSEGRAD_UNROLL
  for (int i = 0; i < kWholeTile; ++i) {
    FUSEGRAD_UNROLL
    for (int j = 0; j < kWholeTile; ++j) {
      if (row + i >= pass.m.size || column + j >= pass.n.size) continue;
      const Wide<T> sum[]{sums[i][j]};
      One::rounded(sum).store(&c[(row + i) * pass.m.c_stride + (column + j) * pass.n.c_stride]);
    }
  }
}

template <class T>
FUSEGRAD_KERNEL_FOR(kThreads, resident_blocks(Form::kWhole, sizeof(T), 1))
whole_kernel(FUSEGRAD_CONSTANT Whole pass) {
  using Run = cuda::Run<T, 16 / sizeof(T)>;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t first = int64_t{cuda::block_index()} * pass.per_block;
  const auto count = static_cast<int>(lesser<int64_t>(pass.batch - first, pass.per_block));
  const int a_size = pass.m.size * pass.k;
  const int b_size = pass.n.size * pass.k;
  const int c_size = pass.m.size * pass.n.size;
  T* const a = reinterpret_cast<T*>(cuda::shared_memory());
  T* const b = &a[pass.per_block * a_size];
  T* const c = &b[pass.per_block * b_size];
  fetch(a, static_cast<const T*>(pass.a) + first * a_size, count * a_size);
  fetch(b, static_cast<const T*>(pass.b) + first * b_size, count * b_size);
  cuda::cp_async_wait();
  cuda::sync_block();

  FUSEGRAD_NO_UNROLL
  for (uint32_t unit = cuda::thread_x(); unit < count * pass.tiles.value; unit += kThreads) {
    const uint32_t matrix = pass.tiles.into(unit);
    const uint32_t tile = unit - matrix * pass.tiles.value;
    const uint32_t row = pass.row_tiles.into(tile);
    multiply_tile(pass, &a[matrix * a_size], &b[matrix * b_size], &c[matrix * c_size],
                  row * kWholeTile, (tile - row * pass.row_tiles.value) * kWholeTile);
  }
  cuda::sync_block();
  T* const out = static_cast<T*>(pass.c) + first * c_size;
  share_out<T>(
      count * c_size, [&](int i) { Run::load(c + i).store(out + i); },
      [&](int i) { out[i] = c[i]; });
}

}  // namespace

void launch_whole(const Context& context, const Pass& pass, const Plan& plan) {
  const auto side = [](const Axis& axis, int64_t Axis::*operand) {
    return Whole::Side{static_cast<int>(axis.size), static_cast<int>(axis.*operand),
                       static_cast<int>(axis.c)};
  };
  const WholeWork work(pass);
  const Whole whole{.a = pass.a,
                    .b = pass.b,
                    .c = pass.c,
                    .batch = pass.kept[2].size,
                    .per_block = plan.matrices,
                    .m = side(pass.m(), &Axis::a),
                    .n = side(pass.n(), &Axis::b),
                    .k = static_cast<int>(pass.k.size),
                    .a_k_stride = static_cast<int>(pass.k.a),
                    .b_k_stride = static_cast<int>(pass.k.b),
                    .tiles = Divisor::of(work.tiles),
                    .row_tiles = Divisor::of(work.row_tiles)};
  const cuda::Kernel kernel = with_float_type(
      pass.dtype, [](auto zero) { return cuda::handle_of<&whole_kernel<decltype(zero)>>(); });
  cuda::launch(context, kernel,
               {ceil_div<int64_t>(whole.batch, plan.matrices), kThreads, 1,
                static_cast<int>(plan.matrices * work.bytes)},
               whole);
}

}  // namespace fusegrad::matmul::direct
