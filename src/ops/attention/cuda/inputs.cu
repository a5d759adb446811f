// The small kernels around a call's passes: they prepare its tables, and check its lengths.
#include "core/cuda/sequences.h"
#include "ops/attention/plan.h"

namespace fusegrad::attention::gpu {
namespace {

constexpr int kThreads = 256;

template <class Real>
FUSEGRAD_KERNEL(kThreads)
prepare_kernel(FUSEGRAD_CONSTANT TablePreparation preparation) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t index = int64_t{cuda::block_index()} * kThreads + cuda::thread_x();
  preparation.run<Real>(index);
  const Buckets& buckets = preparation.buckets;
  if (index + 1 < buckets.edge_count && buckets.edges[index] > buckets.edges[index + 1]) {
    cuda::fail_assertion("time_edges must not fall");
  }
}

// A kernel of its own, because an assert is a call, and ptxas runs the wgmmas of a kernel that has
// any call one at a time. The passes take a sequence with bad offsets to be empty.
// One warp fits into the registers that Hopper's kernel leaves.
FUSEGRAD_KERNEL_FOR(2 * kWarpSize, 32)
check_kernel(FUSEGRAD_CONSTANT Problem problem, int64_t blocks, bool overlaps) {
  if (!overlaps) cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const Sequences& all = problem.sequences;
  cuda::assert_offsets(all, blocks);
  cuda::for_own_share(all.count, blocks, [&](int64_t index) {
    if (problem.targets_of(index) < 0 || problem.targets_of(index) > all.at(index).length) {
      cuda::fail_assertion("a sequence has more targets than items, or fewer than none");
    }
  });
  cuda::await_earlier_kernels();
}

}  // namespace

void prepare(const Context& context, DType dtype, const TablePreparation& preparation) {
  const cuda::Kernel kernel = dtype == DType::kFloat64 ? cuda::handle_of<&prepare_kernel<double>>()
                                                       : cuda::handle_of<&prepare_kernel<float>>();
  const auto blocks = ceil_div<int64_t>(preparation.count(), kThreads);
  cuda::launch(context, kernel, {blocks, kThreads}, preparation);
}

void assert_lengths(const Context& context, const Problem& problem, bool overlaps) {
  if (!problem.sequences.is_jagged() && problem.targets.data == nullptr) return;
  const auto blocks = ceil_div<int64_t>(problem.sequences.count + 1, kWarpSize);
  cuda::launch(context, cuda::handle_of<&check_kernel>(), {blocks, kWarpSize}, problem, blocks,
               overlaps);
}

}  // namespace fusegrad::attention::gpu
