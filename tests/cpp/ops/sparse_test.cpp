// A sparse gradient has the dense one's rows, for exactly the ids that count.
#include "fusegrad/sparse.h"

#include <algorithm>
#include <optional>
#include <set>

#include "fusegrad/embedding_dot.h"
#include "fusegrad/sampled_softmax.h"
#include "ops/embedding/rank.h"
#include "ops/ids.h"

namespace fusegrad::testing {
namespace {

class OwnedRows {
 public:
  explicit OwnedRows(TensorSpec table) : table_(std::move(table)) {}

  SparseOutput output() {
    return [this](int64_t count) -> SparseRows {
      EXPECT_FALSE(values_.has_value());
      ids_.resize(count);
      return {ids_.data(), values_.emplace(TensorSpec{table_.dtype, {count, table_.sizes[1]}})
                               .view()
                               .mutable_data()};
    };
  }

  [[nodiscard]] const std::vector<int64_t>& ids() const { return ids_; }

  void expect(const Values& dense, std::set<int64_t> ids, int64_t padding) const {
    ids.erase(padding);
    ASSERT_EQ(ids_, std::vector(ids.begin(), ids.end()));
    const int64_t width = table_.sizes[1];
    Values expected;
    for (const int64_t id : ids) {
      expected.insert(expected.end(), dense.begin() + id * width, dense.begin() + (id + 1) * width);
    }
    EXPECT_TRUE(values_ && is_rounded(values_->view(), expected));
  }

 private:
  TensorSpec table_;
  std::vector<int64_t> ids_;
  std::optional<Owned> values_;
};

// The same numbers in float64.
Owned widened(const Owned& narrow) {
  Owned wide({DType::kFloat64, narrow.view().sizes});
  std::ranges::copy(narrow.values(), static_cast<double*>(wide.view().mutable_data()));
  return wide;
}

class SparseTest : public BackendTest {
 protected:
  void differentiate(const SampledSoftmax& op, const EmbeddingDot::Gradients& gradients) {
    const auto [loss_spec, specs] = infer(op);
    const Owned loss(loss_spec);
    const Owned ids(specs.candidates);
    const Owned slopes(specs.slopes);
    const Owned scales(specs.scales);
    const Owned known(specs.query_slopes);
    forward(context_, op, {loss.view(), {ids.view(), slopes.view(), scales.view(), known.view()}});
    backward(context_, op, loss.view(), {ids.view(), slopes.view(), scales.view(), known.view()},
             gradients);
  }

  void expect_lookup(DType dtype, int64_t width, const OwnedIds& ids, int64_t rows, int64_t padding,
                     bool divides = false) {
    const Owned grad = Owned::random({dtype, {std::ssize(ids.values), width}});
    OwnedRows found({dtype, {rows, width}});
    backward(context_, {grad.view(), ids.view(), rows, padding, divides}, found.output());
    const Owned dense({DType::kFloat64, {rows, width}});
    backward({Device::kCpu}, {widened(grad).view(), ids.view(), rows, padding, divides},
             dense.view());
    found.expect(dense.values(), {ids.values.begin(), ids.values.end()}, padding);
  }
};

TEST_P(SparseTest, SumsALookupInEveryDtypeAndSpread) {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {1, 6, 136}) {
      const int turn = static_cast<int>(dtype) + static_cast<int>(width / 2);
      const OwnedIds ids({90}, 70, kSpreads[turn % 3], width == 6 ? DType::kInt32 : DType::kInt64);
      expect_lookup(dtype, width, ids, 70, turn % 2 == 0 ? ids.values[3] : kNoPadding, width == 6);
    }
  }
}

TEST_P(SparseTest, HasNoRowsWithoutIdsOrForPaddingAlone) {
  expect_lookup(DType::kFloat32, 4, OwnedIds({0}, 8, Spread::kUniform), 8, kNoPadding);
  expect_lookup(DType::kFloat32, 4, OwnedIds({9}, 8, Spread::kEqual), 8, 4);
  expect_lookup(DType::kFloat32, 0, OwnedIds({9}, 8, Spread::kUniform), 8, 4);
}

TEST_P(SparseTest, RanksStretchesOfSeveralTiles) {
  using embedding::Tally;
  constexpr int64_t kCount = 5 * embedding::gpu::kRankTile + 77;
  constexpr int kShift = 14;
  OwnedIds ids({kCount}, 9000, Spread::kSkewed);
  std::ranges::sort(ids.values);
  const int64_t kept = kCount - 100;
  const int64_t skipped = ids.values[kCount * 3 / 5];
  std::vector<int64_t> entries;
  std::vector<int64_t> distinct;
  std::vector<int64_t> expected;
  for (int64_t i = 0; i < kept; ++i) {
    entries.push_back(ids.values[i] << kShift | i);
    if (ids.values[i] == skipped) continue;
    if (distinct.empty() || distinct.back() != ids.values[i]) distinct.push_back(ids.values[i]);
    expected.push_back((std::ssize(distinct) - 1) << kShift | i);
  }
  std::vector<Tally> tallies(4);
  std::vector<int64_t> ranked(expected.size());
  std::vector<int64_t> listed(distinct.size());
  const embedding::Rank pass{{.count = kCount,
                              .entries = entries.data(),
                              .key_shift = kShift,
                              .skipped_key = skipped,
                              .kept = &kept},
                             int64_t{2} * embedding::gpu::kRankTile,
                             tallies.data(),
                             ranked.data(),
                             listed.data()};
  tally(context_, pass);
  ASSERT_EQ(total_of(context_, pass).distinct, std::ssize(distinct));
  list_ranks(context_, pass);
  EXPECT_EQ(ranked, expected);
  EXPECT_EQ(listed, distinct);
  EXPECT_EQ(tallies[3].entries, std::ssize(expected));
}

TEST_P(SparseTest, ReportsAnIdOutsideTheTable) {
  OwnedIds ids({20}, 7, Spread::kUniform);
  ids.set(13, 7);
  const Owned grad = Owned::random({DType::kFloat32, {20, 4}});
  OwnedRows found({DType::kFloat32, {7, 4}});
  EXPECT_ANY_THROW(backward(context_, {grad.view(), ids.view(), 7}, found.output()));
}

TEST_P(SparseTest, ProjectsTheDotsRows) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
    const Owned queries = Owned::random({dtype, {5, 24}});
    const Owned table = Owned::random({dtype, {40, 24}});
    const OwnedIds ids({5, 7}, 40, Spread::kUniform);
    const Owned d_out = Owned::random({dtype, {5, 7}});
    const auto run = [&](const Owned& left, const Owned& right, const Owned& incoming,
                         const EmbeddingDot::Gradients& gradients) {
      const EmbeddingDot op{left.view(), right.view(), ids.view(), true, 4.8, ids.values[2]};
      const Owned dots(infer(op).dots);
      const Owned scales(infer(op).scales);
      forward(context_, op, {dots.view(), scales.view()});
      backward(context_, op, incoming.view(), scales.view(), gradients);
    };
    OwnedRows found(table.view());
    run(queries, table, d_out, {.d_weight_rows = found.output()});
    const Owned dense({DType::kFloat64, {40, 24}});
    run(widened(queries), widened(table), widened(d_out), {.d_weight = dense.view()});
    found.expect(dense.values(), {ids.values.begin(), ids.values.end()}, ids.values[2]);
  }
}

TEST_P(SparseTest, TheLossNamesNoRowOfAnIgnoredQuery) {
  const Owned queries = Owned::random({DType::kFloat32, {5, 8}});
  const Owned table = Owned::random({DType::kFloat32, {200, 8}});
  const OwnedIds positives({5}, 200, Spread::kUniform);
  const std::vector<float> weights{1, 0, 2, 0, 1};
  for (const bool shares : {false, true}) {
    const OwnedIds negatives(shares ? Dims{6} : Dims{5, 6}, 200, Spread::kUniform);
    SampledSoftmax op{queries.view(), table.view(), positives.view(), negatives.view(),
                      TensorView{weights.data(), {DType::kFloat32, {5}}}};
    op.normalize = true;
    op.padding_idx = negatives.values[0];
    OwnedRows found(table.view());
    differentiate(op, {.d_weight_rows = found.output()});
    const Owned dense(op.weight);
    differentiate(op, {.d_weight = dense.view()});
    std::set<int64_t> counted;
    for (const int query : {0, 2, 4}) {
      const auto first = negatives.values.begin() + (shares ? 0 : query * 6);
      counted.insert(first, first + 6);
      counted.insert(positives.values[query]);
    }
    found.expect(dense.values(), counted, op.padding_idx);
  }
}

TEST_P(SparseTest, TakesIdsBeyond32Bits) {
  constexpr int64_t kRows = int64_t{1} << 38;
  const Owned queries = Owned::random({DType::kFloat32, {1, 6}});
  const Owned row = Owned::random({DType::kFloat32, {6}});
  const TensorView table{row.view().data, {DType::kFloat32, {kRows, 6}}, {0, 1}};
  const std::vector<int64_t> ids{kRows - 1, 5, kRows / 2 + 5};
  const TensorView positives{ids.data(), {DType::kInt64, {1}}};
  const Owned looked_up(queries.view());
  forward(context_, Embedding{table, positives}, looked_up.view());
  EXPECT_EQ(looked_up.values(), row.values());
  for (const Dims& sizes : {Dims{1, 2}, Dims{2}}) {
    SampledSoftmax op{queries.view(), table, positives, {&ids[1], {DType::kInt64, sizes}}};
    op.normalize = op.differentiates_queries = true;
    OwnedRows found(table);
    differentiate(op, {.d_weight_rows = found.output()});
    EXPECT_EQ(found.ids(), (std::vector{ids[1], ids[2], ids[0]}));
  }
}

// The dense gradient's tests try the sort and the sums under more plans.
INSTANTIATE_TEST_SUITE_P(Backends, SparseTest,
                         ::testing::Values(Backend{Device::kCpu, "isa=baseline chunk=4 digit=2"},
                                           Backend{Device::kCuda, ""},
                                           Backend{Device::kCuda, "chunk=5 overhang=2", true}),
                         name_of_backend);

}  // namespace
}  // namespace fusegrad::testing
