// Products with nothing to sum, written in the order of the result's memory.
#include "core/cuda/run.h"
#include "ops/matmul/direct/units.h"

namespace fusegrad::matmul::direct {
namespace {

struct Outer {
  Units units;
  const void* a;
  const void* b;
  void* c;
};

template <class T, int kAccess>
FUSEGRAD_KERNEL_FOR(kThreads, 4)
outer_kernel(FUSEGRAD_CONSTANT Outer pass) {
  using Run = cuda::Run<T, kAccess>;
  using Factor = cuda::Run<T, 1>;
  constexpr int kUnits = outer_units(sizeof(Run));
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const uint32_t first = cuda::block_index() * (kUnits * kThreads) + cuda::thread_x();
  Factor factors[kUnits];
  Run runs[kUnits];
  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnits; ++i) {
    const Place place = pass.units.locate(lesser(first + i * kThreads, pass.units.count - 1));
    factors[i] = Factor::load(static_cast<const T*>(pass.a) + place.a);
    runs[i] = Run::load(static_cast<const T*>(pass.b) + place.b);
  }
  T* c = cuda::advance(static_cast<T*>(pass.c), first * int64_t{sizeof(Run)});
  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnits; ++i) {
    Wide<T> products[kAccess];
    for (int j = 0; j < kAccess; ++j) products[j] = factors[i][0] * runs[i][j];
    const Run rounded = Run::rounded(products);
    if (first + i * kThreads < pass.units.count) rounded.store(c + i * kThreads * kAccess);
  }
}

}  // namespace

void launch_outer(const Context& context, const Pass& pass, const Plan& plan) {
  const Outer outer{Units::of(pass, plan.access), pass.a, pass.b, pass.c};
  const cuda::Kernel kernel =
      cuda::with_run_type(pass.dtype, plan.access, [](auto zero, auto access) {
        return cuda::handle_of<&outer_kernel<decltype(zero), decltype(access)::value>>();
      });
  const int per_block = kThreads * outer_units(plan.access * size_of(pass.dtype));
  cuda::launch(context, kernel, {ceil_div<int64_t>(outer.units.count, per_block), kThreads}, outer);
}

}  // namespace fusegrad::matmul::direct
