#include "fusegrad/jagged.h"

#include "ops/helpers.h"

namespace fusegrad::testing {
namespace {

using JaggedTest = BackendTest;

TEST_P(JaggedTest, PadsAndUnpadsRowsOfEveryAlignment) {
  const std::vector<int32_t> offsets{1, 1, 4, 5};
  const TensorView of_offsets{offsets.data(), {DType::kInt32, {4}}};
  // The source of each padded row, and of each unpadded one.
  const std::vector sources{-1, -1, -1, 1, 2, 3, 4, -1, -1};
  const std::vector kept{-1, 1, 2, 3, 4, -1};
  for (const int64_t width : {1, 6, 8, 1100}) {
    const Owned values = Owned::random({DType::kFloat16, {6, width}});
    const auto rows = [&](const std::vector<int>& from, double fill) {
      const Values all = values.values();
      Values expected;
      for (const int row : from) {
        for (int64_t i = 0; i < width; ++i)
          expected.push_back(row < 0 ? fill : all[row * width + i]);
      }
      return expected;
    };
    const Pad pad{values.view(), of_offsets, 3, -2.5};
    const Owned dense(infer(pad));
    forward(context_, pad, dense.view());
    EXPECT_EQ(dense.values(), rows(sources, -2.5));

    const Unpad unpad{dense.view(), of_offsets, 6};
    const Owned back(infer(unpad));
    forward(context_, unpad, back.view());
    EXPECT_EQ(back.values(), rows(kept, 0));
  }
}

TEST_P(JaggedTest, RefusesBadOffsets) {
  const Owned values = Owned::random({DType::kFloat32, {5, 2}});
  for (const Dims& offsets : {Dims{0, 2, 1}, Dims{0, 3, 6}, Dims{0, 4, 5}, Dims{-1, 0, 1}}) {
    const Pad pad{values.view(), {offsets.data(), {DType::kInt64, {3}}}, 3};
    const Owned dense(infer(pad));
    EXPECT_THROW(forward(context_, pad, dense.view()), std::exception);
    EXPECT_THROW(forward(context_, Unpad{dense.view(), pad.offsets, 5}, values.view()),
                 std::exception);
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, JaggedTest,
                         ::testing::Values(Backend{Device::kCpu, "isa=baseline"},
                                           Backend{Device::kCuda, ""}),
                         name_of_backend);

}  // namespace
}  // namespace fusegrad::testing
