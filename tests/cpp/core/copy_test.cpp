#include "core/copy.h"

#include "support.h"

namespace fusegrad::testing {
namespace {

TEST(Copy, MovesBetweenAnyLayouts) {
  const std::vector<Dims> layouts{
      {240, 16, 1}, {1, 5, 75}, {480, 32, 1}, {16, 80, 1}, {481, 32, 2}};
  for (const Device device : {Device::kCpu, Device::kCuda}) {
    for (const DType dtype : kFloats) {
      const TensorSpec spec{dtype, {5, 15, 16}};
      const Owned source = Owned::random({dtype, {2403}});
      const Owned target({dtype, {2403}});
      for (size_t i = 0; i < layouts.size(); ++i) {
        const TensorView from(source.view().data, spec,
                              i == 4 ? Dims{0, 1, 0} : layouts[i / 2 * 2]);
        const OutputView to(target.view().mutable_data(), spec, layouts[i]);
        copy({device}, to, from);
        EXPECT_EQ(values_of(to), values_of(from)) << name_of(dtype) << " layout " << i;
      }
    }
  }
}

}  // namespace
}  // namespace fusegrad::testing
