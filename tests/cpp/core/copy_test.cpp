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

TEST(Copy, TransposesAndRealignsLargePlanes) {
  const std::vector<Dims> layouts{{4690, 67, 1}, {4690, 1, 70}, {5040, 72, 1}, {1, 134, 2}};
  for (const DType dtype : kFloats) {
    const TensorSpec spec{dtype, {2, 70, 67}};
    const Owned source = Owned::random({dtype, {10075}});
    const Owned target({dtype, {10075}});
    for (size_t i = 0; i < layouts.size(); ++i) {
      const TensorView from(source.view().data, spec, layouts[i]);
      const OutputView to(target.view().mutable_data(), spec, layouts[(i + 2) % 4]);
      copy({Device::kCuda}, to, from);
      EXPECT_EQ(values_of(to), values_of(from)) << name_of(dtype) << " layout " << i;
    }
  }
}

}  // namespace
}  // namespace fusegrad::testing
