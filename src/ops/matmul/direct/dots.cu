// Dot products of a row of a with a few columns of b, which share its loads.
#include <cmath>

#include "ops/matmul/direct/sums.h"

namespace fusegrad::matmul::direct {
namespace {

template <class T, int kAccess, int kColumns, int kDepth>
FUSEGRAD_KERNEL_FOR(kThreads, resident_blocks(Form::kDots, sizeof(T), kAccess))
dots_kernel(FUSEGRAD_CONSTANT Sums pass) {
  using Real = Wide<T>;
  using Run = cuda::Run<T, kAccess>;
  const auto add_step = [&](const T* a, const T* b, int loads, int columns, Real* sums) {
    Run of_a[kDepth]{};
    Run of_b[kDepth][kColumns]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (i < loads) of_a[i] = Run::load(a);
      const T* column = b;
      FUSEGRAD_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        if (i < loads && j < columns) of_b[i][j] = Run::load(column);
        column = cuda::advance(column, pass.b_column_bytes);
      }
      a = cuda::advance(a, pass.load.a);
      b = cuda::advance(b, pass.load.b);
    }
    FUSEGRAD_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      Real sum = 0;
      FUSEGRAD_UNROLL
      for (int k = 0; k < kDepth * kAccess; ++k) {
        sum = std::fma(of_a[k / kAccess][k % kAccess], of_b[k / kAccess][j][k % kAccess], sum);
      }
      sums[j] += sum;
    }
  };
  sum_unit<T, kColumns, kDepth>(pass, add_step);
}

template <class T, int kAccess, bool kHasOneColumn>
cuda::Kernel kernel_for() {
  constexpr Tile kTile = tile_of(Form::kDots, sizeof(T), kAccess, kHasOneColumn);
  return cuda::handle_of<&dots_kernel<T, kAccess, kTile.columns, kTile.depth>>();
}

}  // namespace

void launch_dots(const Context& context, const Pass& pass, const Plan& plan) {
  const cuda::Kernel kernel =
      cuda::with_run_type(pass.dtype, plan.access, [&](auto zero, auto access) {
        using T = decltype(zero);
        constexpr int kAccess = decltype(access)::value;
        return plan.tile.columns == 1 ? kernel_for<T, kAccess, true>()
                                      : kernel_for<T, kAccess, false>();
      });
  launch_sums(context, kernel, pass, plan);
}

}  // namespace fusegrad::matmul::direct
