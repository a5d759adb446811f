// The SIMD loop that converts a block to float32 and back.
#include "core/simd.h"
#include "ops/matmul/widened.h"

namespace fusegrad::matmul {
namespace FUSEGRAD_ISA_NAMESPACE {

template <class To, class From>
void convert(const StridedCopy& plan, int64_t begin, int64_t end) {
  const StridedCopy::Axis inner = plan.axes[0];
  plan.for_each_run(begin, end, [&](StridedCopy::Offsets offsets, int64_t run) {
    To* to = static_cast<To*>(plan.to) + offsets.to;
    const From* from = static_cast<const From*>(plan.from) + offsets.from;
    if (inner.to_stride == 1 && inner.from_stride == 1) {
      return for_each_vector<Stored<To>::kLanes>(0, run, [&](int64_t at, int count) {
        Stored<To>::narrow(Stored<From>::load(from + at, count).widen()).store(to + at, count);
      });
    }
    for (int64_t i = 0; i < run; ++i)
      to[i * inner.to_stride] = narrow<To>(widen(from[i * inner.from_stride]));
  });
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void convert_units(DType to, DType from, const StridedCopy& plan, int64_t begin, int64_t end) {
  using FUSEGRAD_ISA_NAMESPACE::convert;
  if (from == DType::kFloat16) return convert<float, Float16>(plan, begin, end);
  if (from == DType::kBFloat16) return convert<float, BFloat16>(plan, begin, end);
  if (to == DType::kFloat16) return convert<Float16, float>(plan, begin, end);
  if (to == DType::kBFloat16) return convert<BFloat16, float>(plan, begin, end);
  convert<float, float>(plan, begin, end);
}

template void convert_units<kIsa>(DType, DType, const StridedCopy&, int64_t, int64_t);

}  // namespace fusegrad::matmul
