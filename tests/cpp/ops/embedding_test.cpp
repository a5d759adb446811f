#include "fusegrad/embedding.h"

#include <algorithm>

#include "emulator/simt.h"
#include "fusegrad/embedding_dot.h"
#include "ops/embedding/passes.h"
#include "ops/embedding/plan.h"
#include "ops/ids.h"

namespace fusegrad::testing {
namespace {

class EmbeddingTest : public BackendTest {
 protected:
  void expect_gradient(const EmbeddingDenseBackward& op, const std::vector<int64_t>& ids,
                       int offset = 0) {
    const Owned d_weight(infer(op), offset);
    backward(context_, op, d_weight.view());
    const int64_t width = op.grad.sizes.back();
    const Values grad = values_of(op.grad);
    Values counts(op.num_weights);
    for (const int64_t id : ids) ++counts[id];
    Values expected(op.num_weights * width);
    for (size_t i = 0; i < ids.size(); ++i) {
      for (int64_t j = 0; j < width && ids[i] != op.padding_idx; ++j) {
        expected[ids[i] * width + j] +=
            grad[i * width + j] / (op.scale_grad_by_freq ? counts[ids[i]] : 1);
      }
    }
    EXPECT_TRUE(is_rounded(d_weight.view(), expected));
  }
};

TEST_P(EmbeddingTest, LooksRowsUpInAnyLayout) {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {1, 6, 40, 1100}) {
      const Owned table = Owned::random({dtype, {9, width}}, width == 6 ? 1 : 0);
      const OwnedIds ids({3, 7}, 9, Spread::kUniform, width == 6 ? DType::kInt32 : DType::kInt64);
      for (const Dims& strides : {Dims{width, 1}, Dims{1, 9}}) {
        const Embedding op{{table.view().data, table.view(), strides}, ids.view()};
        const Owned out(infer(op));
        forward(context_, op, out.view());
        const Values rows = values_of(op.weight);
        Values expected;
        for (const int64_t id : ids.values) {
          expected.insert(expected.end(), &rows[id * width], &rows[id * width] + width);
        }
        EXPECT_EQ(out.values(), expected);
      }
    }
  }
}

TEST_P(EmbeddingTest, SumsEveryDtypeWidthAndSpread) {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {1, 6, 24, 136}) {
      const Spread spread = kSpreads[(static_cast<int>(dtype) + width / 2) % 3];
      SCOPED_TRACE(text(dtype, " width ", width, " spread ", static_cast<int>(spread)));
      const OwnedIds ids({150}, 37, spread, width == 6 ? DType::kInt32 : DType::kInt64);
      const Owned grad = Owned::random({dtype, {150, width}});
      expect_gradient({grad.view(), ids.view(), 37}, ids.values);
    }
  }
}

TEST_P(EmbeddingTest, SkipsPaddingAndDividesByCounts) {
  for (const Spread spread : kSpreads) {
    const OwnedIds ids({769}, 12, spread);
    const Owned grad = Owned::random({DType::kFloat32, {769, 8}});
    for (const bool divides : {false, true}) {
      for (const int64_t padding : {0, 6}) {
        expect_gradient({grad.view(), ids.view(), 12, padding, divides}, ids.values);
      }
    }
  }
}

TEST_P(EmbeddingTest, TakesMisalignedAndSlicedRows) {
  const OwnedIds ids({5, 9}, 1000, Spread::kSkewed);
  const Owned wide = Owned::random({DType::kBFloat16, {5, 9, 200}});
  for (const int offset : {0, 1}) {
    const TensorView slice{static_cast<const uint16_t*>(wide.view().data) + 8 * offset,
                           {DType::kBFloat16, {5, 9, 136}},
                           wide.view().strides};
    expect_gradient({slice, ids.view(), 1000}, ids.values, offset);
  }
}

TEST_P(EmbeddingTest, GivesZerosForNoIds) {
  const OwnedIds ids({0}, 5, Spread::kUniform);
  const Owned grad({DType::kFloat16, {0, 3}});
  expect_gradient({grad.view(), ids.view(), 5, kNoPadding, true}, ids.values);
}

TEST_P(EmbeddingTest, SortsSeveralTilesStably) {
  using embedding::Sort;
  const int64_t count = GetParam().device == Device::kCuda ? 9 * Sort::kGpuTile - 5 : 70000;
  for (const auto& [bits, digits] : {std::pair{10, 1}, std::pair{3, 2}}) {
    const int64_t rows = int64_t{1} << bits * digits;
    const OwnedIds ids({count}, rows, bits == 10 ? Spread::kUniform : Spread::kSkewed);
    std::vector<int64_t> sorted(count);
    std::vector<int64_t> spare(count);
    std::vector<int64_t> counts(10 << bits);
    std::vector<char> cleared(70001, 1);
    embedding::run(context_, DType::kFloat32,
                   Sort{{ids.view().data, count, rows, true},
                        17,
                        bits,
                        digits,
                        sorted.data(),
                        spare.data(),
                        counts.data(),
                        nullptr,
                        cleared.data() + 3,
                        69997});
    std::vector<int64_t> expected(count);
    for (int64_t i = 0; i < count; ++i) expected[i] = ids.values[i] << 17 | i;
    std::ranges::sort(expected);
    EXPECT_EQ(sorted, expected);
    EXPECT_EQ(std::ranges::count(cleared, 0), 69997);
    EXPECT_EQ(cleared[2] + cleared.back(), 2);
  }
}

TEST_P(EmbeddingTest, ReportsAnIdOutsideTheTableAndStaysInBounds) {
  for (const int64_t bad : {int64_t{-1}, int64_t{7}, int64_t{1} << 40}) {
    OwnedIds ids({20}, 7, Spread::kUniform);
    ids.set(13, bad);
    const Owned rows = Owned::random({DType::kFloat32, {20, 4}});
    const Owned table = Owned::random({DType::kFloat32, {7, 4}});
    EXPECT_ANY_THROW(forward(context_, Embedding{table.view(), ids.view()}, rows.view()));
    EXPECT_ANY_THROW(backward(context_, {rows.view(), ids.view(), 7}, table.view()));
  }
}

FUSEGRAD_RUN_ON_EMBEDDING_BACKENDS(EmbeddingTest);

TEST(EmbeddingPlanTest, NarrowBagsFitTheSmallestSharedMemory) {
  emulator::settings().gpu.shared_bytes_per_block = 99 * 1024;
  for (const int64_t width : {1, 2, 4, 6}) {
    const Owned table = Owned::random({DType::kFloat64, {3, width}});
    const Owned queries = Owned::random({DType::kFloat64, {1, width}});
    const OwnedIds ids({1, 24}, 3, Spread::kUniform);
    const Owned d_out = Owned::random({DType::kFloat64, {1, 24}});
    const Owned scales({DType::kFloat64, {0}});
    EXPECT_NO_THROW(backward({Device::kCuda},
                             EmbeddingDot{queries.view(), table.view(), ids.view()}, d_out.view(),
                             scales.view(), {queries.view()}));
  }
  emulator::settings() = {};
}

TEST(EmbeddingPlanTest, FollowsTheShape) {
  const GpuProfile h100{132, 228 * 1024, 227 * 1024, int64_t{50} << 20};
  const auto plan = [&](int64_t ids, int64_t rows, int64_t width) {
    return embedding::plan_for({.ids = ids, .rows = rows, .width = width}, &h100);
  };
  EXPECT_EQ(plan(5'000'000, 129, 1).route, embedding::Route::kPrivate);
  EXPECT_EQ(plan(5'000'000, 5000, 1).route, embedding::Route::kSorted);
  EXPECT_EQ(plan(2000, 50'000, 768).clear, embedding::Clear::kTable);
  const embedding::Plan huge = plan(1'000'000, 1'000'000, 128);
  EXPECT_EQ(huge.clear, embedding::Clear::kAbsent);
  EXPECT_EQ(huge.digits, 2);
  EXPECT_EQ(huge.first.access, 4);
}

}  // namespace
}  // namespace fusegrad::testing
