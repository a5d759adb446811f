// Sums of b's rows, each scaled by an element of a.
#include <cmath>

#include "ops/matmul/direct/sums.h"

namespace fusegrad::matmul::direct {
namespace {

template <class T, int kAccess>
FUSEGRAD_KERNEL_FOR(kThreads, resident_blocks(Form::kRows, sizeof(T), kAccess))
rows_kernel(FUSEGRAD_CONSTANT Sums pass) {
  using Real = Wide<T>;
  using Run = cuda::Run<T, kAccess>;
  using Factor = cuda::Run<T, 1>;
  constexpr int kDepth = tile_of(Form::kRows, sizeof(T), kAccess).depth;
  const auto add_step = [&](const T* a, const T* b, int loads, int /*columns*/, Real* sums) {
    Run runs[kDepth]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (i < loads) runs[i] = Run::load(b);
      b = cuda::advance(b, pass.load.b);
    }
    const Real one[]{1};
    Factor factors[kDepth];
    for (Factor& factor : factors) factor = Factor::rounded(one);
    if (pass.a != nullptr) {
      FUSEGRAD_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (i < loads) factors[i] = Factor::load(a);
        a = cuda::advance(a, pass.load.a);
      }
    }
    FUSEGRAD_UNROLL
    for (int j = 0; j < kAccess; ++j) {
      Real sum = 0;
      FUSEGRAD_UNROLL
      for (int i = 0; i < kDepth; ++i) sum = std::fma(factors[i][0], runs[i][j], sum);
      sums[j] += sum;
    }
  };
  sum_unit<T, kAccess, kDepth>(pass, add_step);
}

}  // namespace

void launch_rows(const Context& context, const Pass& pass, const Plan& plan) {
  const cuda::Kernel kernel =
      cuda::with_run_type(pass.dtype, plan.access, [](auto zero, auto access) {
        return cuda::handle_of<&rows_kernel<decltype(zero), decltype(access)::value>>();
      });
  launch_sums(context, kernel, pass, plan);
}

}  // namespace fusegrad::matmul::direct
