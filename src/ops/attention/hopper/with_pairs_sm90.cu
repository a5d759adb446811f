#include "ops/attention/hopper/kernel.h"

namespace fusegrad::attention::hopper {

cuda::Kernel kernel_with_pairs(DType dtype, const Variant& variant) {
  if (dtype == DType::kFloat32) return kernel_of<float, 64, true>(variant);
  const auto of_width = [&](auto zero) {
    using T = decltype(zero);
    return variant.width == 64 ? kernel_of<T, 64, true>(variant) : kernel_of<T, 128, true>(variant);
  };
  return dtype == DType::kFloat16 ? of_width(Float16{}) : of_width(BFloat16{});
}

}  // namespace fusegrad::attention::hopper
