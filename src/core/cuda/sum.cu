#include <algorithm>
#include <bit>

#include "core/cuda/reduce.h"
#include "core/floats.h"
#include "core/sum.h"

namespace fusegrad::cuda {
namespace {

constexpr int kThreads = 512;

struct SumPair {
  StridedSum sums[2];
  uint32_t blocks_each;
};

// Along x a block takes adjacent outputs; along y it shares their terms.
template <class Real>
FUSEGRAD_KERNEL(kThreads)
sum_kernel(FUSEGRAD_CONSTANT SumPair pair) {
  await_earlier_kernels();
  const StridedSum& sum = pair.sums[block_index() / pair.blocks_each];
  const int64_t output = int64_t{block_index() % pair.blocks_each} * threads_x() + thread_x();
  double total = 0;
  if (output < sum.outputs) {
    constexpr int kInFlight = 8;
    const int step = threads_y();
    for (int64_t first = thread_y(); first < sum.terms; first += int64_t{kInFlight} * step) {
      Real terms[kInFlight];
      FUSEGRAD_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int64_t term = first + int64_t{i} * step;
        const int64_t index = output * sum.output_stride + term * sum.term_stride;
        terms[i] = term < sum.terms ? static_cast<const Real*>(sum.in)[index] : 0;
      }
      for (const Real term : terms) total += term;
    }
  }

  reduce_down(total, [](double& mine, double other) { mine += other; });
  if (thread_y() == 0 && output < sum.outputs) store_as(sum.dtype, sum.out, output, total);
}

}  // namespace

void add_up(const Context& context, std::span<const StridedSum> sums, bool of_doubles) {
  const StridedSum& first = sums.front();
  // Eight floats are one sector of memory, so a narrower block would waste part of each read.
  const int64_t most = kThreads / std::bit_ceil<uint64_t>(std::min<int64_t>(first.outputs, 8));
  const auto sharers = static_cast<int>(std::bit_ceil<uint64_t>(std::min(first.terms / 4, most)));
  const int outputs = kThreads / sharers;
  const auto blocks = ceil_div<int64_t>(first.outputs, outputs);
  const Kernel kernel =
      of_doubles ? handle_of<&sum_kernel<double>>() : handle_of<&sum_kernel<float>>();
  launch(context, kernel, {blocks * std::ssize(sums), outputs, sharers, kThreads * sizeof(double)},
         SumPair{{first, sums.back()}, static_cast<uint32_t>(blocks)});
}

}  // namespace fusegrad::cuda
