#include "core/sum.h"

#include <array>

#include "core/cpu.h"
#include "core/floats.h"

namespace fusegrad {
namespace {

template <class Real>
void sum_outputs(const StridedSum& sum, int64_t begin, std::span<double> totals) {
  for (int64_t term = 0; term < sum.terms; ++term) {
    const Real* in =
        static_cast<const Real*>(sum.in) + begin * sum.output_stride + term * sum.term_stride;
    for (size_t i = 0; i < totals.size(); ++i) totals[i] += in[i * sum.output_stride];
  }
  for (const double total : totals) store_as(sum.dtype, sum.out, begin++, total);
}

}  // namespace

void add_up(const Context& context, std::span<const StridedSum> sums, bool of_doubles) {
  if (sums.empty()) return;
  of_doubles |= sums.front().dtype == DType::kFloat64;
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return cuda::add_up(context, sums, of_doubles);
  }
  constexpr int64_t kOutputsPerTask = 512;
  for (const StridedSum& sum : sums) {
    for_each_range(context, sum.outputs, kOutputsPerTask, [&](int64_t begin, int64_t end) {
      std::array<double, kOutputsPerTask> buffer{};
      const auto totals = std::span(buffer).first(end - begin);
      if (of_doubles) {
        sum_outputs<double>(sum, begin, totals);
      } else {
        sum_outputs<float>(sum, begin, totals);
      }
    });
  }
}

}  // namespace fusegrad
