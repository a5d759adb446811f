#include "fusegrad/embedding_dot.h"

#include <algorithm>
#include <numeric>

#include "fusegrad/norm.h"
#include "fusegrad/sampled_softmax.h"
#include "ops/ids.h"

namespace fusegrad::testing {
namespace {

// The formula and its gradients in double.
struct Reference {
  Reference(const EmbeddingDot& op, std::vector<int64_t> ids)
      : op(op), ids(std::move(ids)), queries(values_of(op.queries)), table(values_of(op.weight)) {
    for (size_t i = 0; i < this->ids.size(); ++i) {
      const double* row = &table[this->ids[i] * width];
      const double norm = std::sqrt(std::inner_product(row, row + width, row, 0.0));
      scales.push_back(op.normalize ? 1 / std::max(norm, op.eps) : 1);
      turns.push_back(op.normalize && norm >= op.eps);
      dots.push_back(scales[i] *
                     std::inner_product(row, row + width, &queries[i / group * width], 0.0));
    }
  }

  void expect_gradients(const Values& d_out, const Owned& d_queries, const Owned& d_weight) const {
    Values of_queries(queries.size());
    Values of_table(table.size());
    for (size_t i = 0; i < ids.size(); ++i) {
      for (int64_t j = 0; j < width; ++j) {
        const int64_t in_queries = static_cast<int64_t>(i) / group * width + j;
        const double unit = table[ids[i] * width + j] * scales[i];
        of_queries[in_queries] += d_out[i] * unit;
        if (ids[i] == op.padding_idx) continue;
        of_table[ids[i] * width + j] +=
            d_out[i] * scales[i] * (queries[in_queries] - (turns[i] ? dots[i] * unit : 0));
      }
    }
    EXPECT_TRUE(is_rounded(d_queries.view(), of_queries));
    EXPECT_TRUE(is_rounded(d_weight.view(), of_table));
  }

  EmbeddingDot op;
  std::vector<int64_t> ids;
  int64_t width = op.queries.sizes[1];
  int64_t group = static_cast<int64_t>(ids.size()) / op.queries.sizes[0];
  Values queries;
  Values table;
  Values dots;
  Values scales;
  std::vector<bool> turns;
};

class EmbeddingDotTest : public BackendTest {
 protected:
  void expect_right(DType dtype, int64_t count, int64_t group, int64_t width, bool normalize,
                    Spread spread) {
    SCOPED_TRACE(text(dtype, Dims{count, group, width}, normalize ? " normalized" : ""));
    const Owned queries = Owned::random({dtype, {count, width}});
    const Owned table = Owned::random({dtype, {19, width}});
    const OwnedIds ids({count, group}, 19, spread);
    // About half of the rows are shorter than this eps.
    const EmbeddingDot op{queries.view(), table.view(), ids.view(), normalize, std::sqrt(width), 1,
                          width == 6};
    const auto specs = infer(op);
    const Owned dots(specs.dots);
    const Owned scales(specs.scales);
    forward(context_, op, {dots.view(), scales.view()});
    const Reference reference(op, ids.values);
    EXPECT_TRUE(is_rounded(dots.view(), reference.dots));

    const Owned d_out = Owned::random(specs.dots);
    const Owned d_queries(op.queries);
    const Owned d_weight(op.weight);
    backward(context_, op, d_out.view(), scales.view(), {d_queries.view(), d_weight.view()});
    reference.expect_gradients(d_out.values(), d_queries, d_weight);
  }
};

TEST_P(EmbeddingDotTest, MatchesTheFormulaInEveryDtypeAndWidth) {
  for (const DType dtype : kFloats) {
    for (const int64_t width : {3, 6, 136}) {
      const int turn = static_cast<int>(dtype) + static_cast<int>(width);
      expect_right(dtype, 5, 7, width, turn % 2 == 0, kSpreads[turn % 3]);
    }
  }
}

TEST_P(EmbeddingDotTest, SplitsLongBagsAndWideRows) {
  expect_right(DType::kFloat32, 2, 300, 8, true, Spread::kUniform);
  expect_right(DType::kBFloat16, 3, 1, 1101, true, Spread::kUniform);
}

TEST_P(EmbeddingDotTest, SampledSoftmaxReadsNoQueryOfWeightZero) {
  // With eight rows, the sort needs one more bit for the gaps.
  const Owned table = Owned::random({DType::kFloat32, {8, 8}});
  const Owned queries = Owned::random({DType::kFloat32, {5, 8}});
  OwnedIds positives({5}, 8, Spread::kUniform);
  OwnedIds negatives({5, 6}, 8, Spread::kUniform);
  const std::vector<float> weights{1, 0, 2, 0, 0};
  const auto results = [&](bool of_queries) {
    SampledSoftmax op{queries.view(), table.view(), positives.view(), negatives.view(),
                      TensorView{weights.data(), {DType::kFloat32, {5}}}};
    op.normalize = true;
    op.differentiates_queries = of_queries;
    const auto [loss_spec, saved] = infer(op);
    const Owned loss(loss_spec);
    const Owned candidates(saved.candidates);
    const Owned slopes(saved.slopes);
    const Owned scales(saved.scales);
    const Owned known(saved.query_slopes);
    const Owned d_queries(op.queries);
    const Owned d_weight(op.weight);
    forward(context_, op,
            {loss.view(), {candidates.view(), slopes.view(), scales.view(), known.view()}});
    backward(context_, op, loss.view(),
             {candidates.view(), slopes.view(), scales.view(), known.view()},
             {d_queries.view(), d_weight.view()});
    return std::vector{loss.values(), scales.values(), d_queries.values(), d_weight.values()};
  };
  const std::vector expected{results(false), results(true)};
  positives.set(1, -100);
  negatives.set(3 * 6 + 2, 8);
  store_as(DType::kFloat32, queries.view().mutable_data(), 4 * 8, NAN);
  EXPECT_EQ((std::vector{results(false), results(true)}), expected);
  negatives.set(2, -1);
  EXPECT_ANY_THROW(results(true));
}

TEST_P(EmbeddingDotTest, ReportsAnIdOutsideTheTableAndStaysInBounds) {
  const Owned queries = Owned::random({DType::kFloat32, {3, 4}});
  const Owned table = Owned::random({DType::kFloat32, {7, 4}});
  OwnedIds ids({3, 5}, 7, Spread::kUniform);
  ids.set(8, 7);
  const EmbeddingDot op{queries.view(), table.view(), ids.view()};
  const Owned dots = Owned::random(infer(op).dots);
  const Owned scales(infer(op).scales);
  const Owned d_queries(op.queries);
  EXPECT_ANY_THROW(backward(context_, op, dots.view(), scales.view(), {d_queries.view()}));
  EXPECT_ANY_THROW(forward(context_, op, {dots.view(), scales.view()}));
}

FUSEGRAD_RUN_ON_EMBEDDING_BACKENDS(EmbeddingDotTest);

}  // namespace
}  // namespace fusegrad::testing
