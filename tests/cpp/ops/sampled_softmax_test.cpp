#include "fusegrad/sampled_softmax.h"

#include <algorithm>
#include <numeric>

#include "fusegrad/norm.h"
#include "ops/ids.h"

namespace fusegrad::testing {
namespace {

// The formula and its gradients in double.
class Reference {
 public:
  Reference(const SampledSoftmax& op, const OwnedIds& positives, const OwnedIds& negatives,
            const Values& d_loss)
      : op_(op), queries_(values_of(op.queries)), table_(values_of(op.weight)) {
    const int64_t count = op.queries.sizes[0];
    const int64_t each = op.negatives.sizes.back();
    const Values weights = op.weights ? values_of(*op.weights) : Values(count, 1);
    const Values log_q = op.log_q ? values_of(*op.log_q) : Values();
    const double total =
        op.reduction == Reduction::kMean ? std::accumulate(weights.begin(), weights.end(), 0.0) : 1;
    if (op.positive_rows) rows_ = values_of(*op.positive_rows);
    loss.resize(d_loss.size());
    d_queries.resize(queries_.size());
    d_table.resize(table_.size());
    d_rows.resize(rows_.size());
    for (int64_t t = 0; t < count; ++t) {
      if (weights[t] == 0) continue;
      const auto first = negatives.values.begin() + (op.negatives.sizes.size() == 1 ? 0 : t * each);
      std::vector<int64_t> ids{positives.values[t]};
      ids.insert(ids.end(), first, first + each);
      const auto is_hit = [&](size_t i) { return op.remove_hits && i > 0 && ids[i] == ids[0]; };
      Values odds;
      for (size_t i = 0; i < ids.size(); ++i) {
        const double logit = candidate(t, i, ids[i]).dot / op.temperature;
        odds.push_back(std::exp(is_hit(i) ? op.hit_logit : logit - (op.log_q ? log_q[ids[i]] : 0)));
      }
      const double sum = std::accumulate(odds.begin(), odds.end(), 0.0);
      const int64_t place = op.reduction == Reduction::kNone ? t : 0;
      loss[place] -= weights[t] / total * std::log(odds[0] / sum);
      const double factor = d_loss[place] * weights[t] / total / op.temperature;
      for (size_t i = 0; i < ids.size(); ++i) {
        if (!is_hit(i)) add(t, candidate(t, i, ids[i]), factor * (odds[i] / sum - (i == 0)));
      }
    }
  }

  Values loss;
  Values d_queries;
  Values d_table;
  Values d_rows;

 private:
  struct Candidate {
    const double* row;
    double* gradient;
    double dot;
    double scale;
    bool turns;
  };

  Candidate candidate(int64_t t, size_t index, int64_t id) {
    const bool is_given = index == 0 && op_.positive_rows;
    const double* row = is_given ? &rows_[t * width_] : &table_[id * width_];
    double* gradient = is_given                ? &d_rows[t * width_]
                       : id == op_.padding_idx ? nullptr
                                               : &d_table[id * width_];
    const double norm = std::sqrt(std::inner_product(row, row + width_, row, 0.0));
    const double scale = op_.normalize ? 1 / std::max(norm, op_.eps) : 1;
    const double dot = std::inner_product(row, row + width_, &queries_[t * width_], 0.0);
    return {row, gradient, scale * dot, scale, op_.normalize && norm >= op_.eps};
  }

  void add(int64_t t, const Candidate& each, double slope) {
    for (int64_t j = 0; j < width_; ++j) {
      const double unit = each.row[j] * each.scale;
      d_queries[t * width_ + j] += slope * unit;
      if (each.gradient == nullptr) continue;
      each.gradient[j] +=
          slope * each.scale * (queries_[t * width_ + j] - (each.turns ? each.dot * unit : 0));
    }
  }

  const SampledSoftmax& op_;
  int64_t width_ = op_.queries.sizes[1];
  Values queries_;
  Values table_;
  Values rows_;
};

// For products whose factors are rounded: within that share of the largest value.
::testing::AssertionResult is_near(const TensorView& view, const Values& expected, double share) {
  const Values actual = values_of(view);
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= share * largest) continue;
    return ::testing::AssertionFailure() << i << ": " << actual[i] << " for " << expected[i];
  }
  return ::testing::AssertionSuccess();
}

// Bits of a `Case`.
enum Option : uint16_t {
  kNormalized = 1,
  kWeighted = 2,
  kRows = 4,
  kLogQ = 8,
  kFilled = 16,
  kKept = 32,
  kAhead = 64,
  kTf32 = 128,
  kAsFloat16 = 256,
  kAsBFloat16 = 512,
};

struct Case {
  DType dtype;
  int64_t queries;
  int64_t negatives;
  int64_t width;
  int options;
  Reduction reduction = Reduction::kMean;
  int64_t rows = 11;
};

void fill(const Owned& tensor, int64_t begin, int64_t end, double value) {
  for (int64_t i = begin; i < end; ++i) {
    store_as(tensor.view().dtype, tensor.view().mutable_data(), i, value);
  }
}

class SampledSoftmaxTest : public BackendTest {
 protected:
  void expect_right(const Case& each, bool shares) {
    const auto [dtype, count, negatives_each, width, options, reduction, rows] = each;
    SCOPED_TRACE(text(dtype, Dims{count, negatives_each, width}, " options ", options));
    const auto has = [&](Option option) { return (each.options & option) != 0; };
    const DType wide = accumulation_dtype(dtype);
    const DType ids = has(kLogQ) ? DType::kInt32 : DType::kInt64;
    const Owned queries = Owned::random({dtype, {count, width}});
    const Owned table = Owned::random({dtype, {rows, width}});
    const Owned own_rows = Owned::random({dtype, {count, width}});
    const Owned log_q = Owned::random({wide, {rows}});
    const Owned weights({wide, {count}});
    OwnedIds positives({count}, rows, Spread::kUniform, ids);
    OwnedIds negatives(shares ? Dims{negatives_each} : Dims{count, negatives_each}, rows,
                       Spread::kUniform, ids);
    // About half of the rows are shorter than this eps.
    SampledSoftmax op{.queries = queries.view(),
                      .weight = table.view(),
                      .positives = positives.view(),
                      .negatives = negatives.view(),
                      .temperature = has(kNormalized) ? 0.75 : std::sqrt(width),
                      .normalize = has(kNormalized),
                      .padding_idx = 2,
                      .differentiates_queries = has(kAhead),
                      .eps = std::sqrt(width),
                      .remove_hits = !has(kKept),
                      .reduction = reduction,
                      .allows_tf32 = has(kTf32)};
    if (has(kWeighted)) op.weights = weights.view();
    if (has(kRows)) op.positive_rows = own_rows.view();
    if (has(kLogQ)) op.log_q = log_q.view();
    if (has(kAsFloat16)) op.product_dtype = DType::kFloat16;
    if (has(kAsBFloat16)) op.product_dtype = DType::kBFloat16;
    if (has(kFilled)) op.hit_logit = 0.5;
    if (has(kRows) && !has(kLogQ)) positives.set(0, -1);
    const auto [loss_spec, saved] = infer(op);
    const Owned d_loss = Owned::random(loss_spec);
    for (int64_t t = 0; has(kWeighted) && t < count; ++t) {
      const bool counts = t % 3 != 1 && (t < count / 4 || t >= 3 * count / 4);
      fill(weights, t, t + 1, counts ? 1 + t % 2 : 0);
      if (counts) continue;
      fill(queries, t * width, (t + 1) * width, NAN);
      fill(own_rows, t * width, (t + 1) * width, NAN);
      if (reduction == Reduction::kNone) fill(d_loss, t, t + 1, NAN);
      positives.set(t, -100);
      if (!shares && negatives_each > 0) negatives.set(t * negatives_each, rows);
    }

    const Owned loss(loss_spec);
    const Owned candidates(saved.candidates);
    const Owned slopes(saved.slopes);
    const Owned scales(saved.scales);
    const Owned known(saved.query_slopes);
    const Owned d_queries(op.queries);
    const Owned d_table(op.weight);
    const Owned d_rows(op.queries);
    forward(context_, op,
            {loss.view(), {candidates.view(), slopes.view(), scales.view(), known.view()}});
    backward(context_, op, d_loss.view(),
             {candidates.view(), slopes.view(), scales.view(), known.view()},
             {d_queries.view(), d_table.view()},
             has(kRows) ? OptionalOutput(d_rows.view()) : std::nullopt);

    const Reference expected(op, positives, negatives, d_loss.values());
    const bool rounds_factors = has(kTf32) || op.product_dtype;
    const bool on_tensor_cores =
        shares && context_.device == Device::kCuda && (size_of(dtype) == 2 || rounds_factors);
    const double share = op.product_dtype.value_or(dtype) == DType::kBFloat16 ? 0x1p-7 : 0x1p-9;
    const auto matches = [&](const Owned& actual, const Values& values, bool is_exact) {
      return is_exact ? is_rounded(actual.view(), values) : is_near(actual.view(), values, share);
    };
    EXPECT_TRUE(matches(loss, expected.loss, !on_tensor_cores || !rounds_factors));
    EXPECT_TRUE(matches(d_queries, expected.d_queries, !on_tensor_cores));
    EXPECT_TRUE(matches(d_table, expected.d_table, !on_tensor_cores));
    if (has(kRows)) {
      EXPECT_TRUE(matches(d_rows, expected.d_rows, !on_tensor_cores || !rounds_factors));
    }
  }
};

TEST_P(SampledSoftmaxTest, MatchesTheFormulaWithNegativesOfItsOwn) {
  using enum DType;
  using enum Reduction;
  for (const Case& each : {
           Case{kBFloat16, 5, 0, 8, kNormalized | kAhead},
           {kFloat32, 5, 0, 8, kNormalized | kRows | kAhead},
           {kFloat64, 5, 9, 8, kWeighted | kRows | kLogQ | kAhead, kSum},
           {kFloat32, 5, 140, 8, kNormalized | kAhead},
           {kFloat16, 5, 6, 264, kNormalized | kLogQ | kFilled | kAhead, kNone},
           {kFloat32, 9, 3, 8, kNormalized | kWeighted | kRows | kFilled, kNone},
           {kFloat32, 9, 6, 8, kNormalized | kWeighted | kRows | kFilled | kAhead, kNone},
           {kBFloat16, 9, 6, 6, kWeighted | kRows | kLogQ | kKept | kAhead},
           {kFloat32, 5, 5, 256, kNormalized | kWeighted | kRows | kAhead},
       }) {
    expect_right(each, false);
  }
}

TEST_P(SampledSoftmaxTest, MatchesTheFormulaWithSharedNegatives) {
  using enum DType;
  using enum Reduction;
  for (const Case& each : {
           Case{kFloat32, 3, 0, 3, kNormalized},
           {kFloat64, 5, 1, 17, kNormalized | kWeighted | kLogQ | kFilled, kNone},
           {kFloat32, 9, 11, 5, kNormalized | kWeighted | kRows | kFilled, kSum},
           {kFloat16, 9, 9, 9, kWeighted | kRows | kLogQ | kKept, kNone},
       }) {
    expect_right(each, true);
  }
}

TEST_P(SampledSoftmaxTest, ReportsAnIdOutsideTheTable) {
  const Owned queries = Owned::random({DType::kFloat64, {2, 4}});
  const Owned log_q = Owned::random({DType::kFloat64, {2}});
  for (const int turn : {0, 1, 2, 3}) {
    OwnedIds positives({2}, 2, Spread::kUniform);
    OwnedIds negatives(turn < 2 ? Dims{3} : Dims{2, 3}, 2, Spread::kUniform);
    (turn % 2 == 0 ? positives : negatives).set(1, turn < 2 ? 2 : -2);
    const SampledSoftmax op{.queries = queries.view(),
                            .weight = queries.view(),
                            .positives = positives.view(),
                            .negatives = negatives.view(),
                            .positive_rows = queries.view(),
                            .log_q = log_q.view()};
    const auto [loss, saved] = infer(op);
    const Owned outputs[]{Owned(loss), Owned(saved.candidates), Owned(saved.slopes),
                          Owned(saved.scales)};
    const OutputView& empty = outputs[3].view();
    EXPECT_ANY_THROW(forward(
        context_, op, {outputs[0].view(), {outputs[1].view(), outputs[2].view(), empty, empty}}));
  }
}

FUSEGRAD_RUN_ON_EMBEDDING_BACKENDS(SampledSoftmaxTest);

// These are slow on the emulator, so they take fewer plans.
class LargeSampledSoftmaxTest : public SampledSoftmaxTest {};

TEST_P(LargeSampledSoftmaxTest, SortsOnlyTheIdsOfQueriesThatCount) {
  expect_right({DType::kFloat32, 128, 140, 1, kWeighted | kRows, Reduction::kNone, 1500}, false);
}

TEST_P(LargeSampledSoftmaxTest, MultipliesSeveralTilesInEachArithmetic) {
  using enum DType;
  for (const Case& each : {
           Case{kBFloat16, 133, 131, 9, kNormalized | kLogQ},
           {kFloat16, 70, 9, 131, kNormalized | kWeighted},
           {kFloat32, 37, 35, 34, kNormalized | kRows | kTf32},
           {kFloat32, 9, 11, 10, kNormalized | kAsFloat16 | kTf32},
           {kFloat32, 9, 11, 10, kWeighted | kAsBFloat16},
           {kFloat32, 133, 131, 133, kLogQ | kFilled},
           {kFloat64, 210, 67, 66, kNormalized | kWeighted, Reduction::kNone, 90},
       }) {
    expect_right(each, true);
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, LargeSampledSoftmaxTest,
                         ::testing::Values(Backend{Device::kCpu, "isa=avx2"},
                                           Backend{Device::kCpu, "isa=baseline rounds=2 splits=2"},
                                           Backend{Device::kCuda, ""},
                                           Backend{Device::kCuda, "rounds=2 splits=2", true}),
                         name_of_backend);

}  // namespace
}  // namespace fusegrad::testing
