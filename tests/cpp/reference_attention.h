// Attention and its gradients from the formula, a pair at a time, in double.
#pragma once

#include <algorithm>
#include <cmath>

#include "fusegrad/hstu_attention.h"
#include "support.h"

namespace fusegrad::testing {

inline bool sees(int64_t i, int64_t j, int64_t length, int64_t targets, bool causal, int64_t window,
                 int64_t context) {
  const int64_t shift = std::max<int64_t>(context - 1, 0);
  const int64_t last = length - shift - targets;
  const auto position = [&](int64_t item) {
    return std::min(std::max<int64_t>(item - shift, 0), last);
  };
  const int64_t distance = causal ? position(i) - position(j) : std::abs(position(i) - position(j));
  return ((i == j || distance > 0) && (window == 0 || distance <= window)) ||
         (context > 0 && position(i) == 0 && position(j) < last);
}

// A sum, and the root of the sum of its terms' squares, which says how far rounding may move it.
struct Sums {
  Values values;
  Values squares;

  explicit Sums(const OptionalView& like) : values(like ? like->numel() : 0), squares(values) {}

  void add(int64_t index, double term) {
    values[index] += term;
    squares[index] += term * term;
  }

  // `term_error` is the relative error of one term.
  [[nodiscard]] ::testing::AssertionResult matches(const TensorView& actual,
                                                   double term_error) const {
    const double largest = squares.empty() ? 0 : std::sqrt(std::ranges::max(squares));
    const Values found = values_of(actual);
    const int bits = actual.dtype == DType::kBFloat16  ? 8
                     : actual.dtype == DType::kFloat16 ? 11
                                                       : 24;
    for (size_t i = 0; i < values.size(); ++i) {
      const double rounding =
          actual.dtype == DType::kFloat64 ? 0 : std::ldexp(std::abs(values[i]) + 0x1p-14, -bits);
      const double allowed =
          squares[i] == 0 ? 0 : rounding + term_error * (2 * std::sqrt(squares[i]) + largest);
      if (!(std::abs(found[i] - values[i]) <= allowed)) {
        return ::testing::AssertionFailure()
               << "element " << i << " is " << found[i] << ", not " << values[i];
      }
    }
    return ::testing::AssertionSuccess();
  }
};

// Its integers are int64 and contiguous.
class ReferenceAttention {
 public:
  ReferenceAttention(const HstuAttention& op, const TensorView& d_out)
      : out(op.v),
        d_q(op.q),
        d_k(op.k),
        d_v(op.v),
        d_bias(op.bias),
        d_position_bias(op.position_bias),
        d_time_bias(op.time_bias),
        op_(op),
        heads_(op.q.sizes.end()[-2]),
        length_(op.max_length.value_or(op.q.sizes[1])),
        q_(values_of(op.q)),
        k_(values_of(op.k)),
        v_(values_of(op.v)),
        d_out_(values_of(d_out)),
        mask_(read(op.mask)),
        bias_(read(op.bias)),
        position_(read(op.position_bias)),
        time_(read(op.time_bias)) {
    const int64_t count = op.offsets ? op.offsets->sizes[0] - 1 : op.q.sizes[0];
    for (int64_t b = 0; b < count; ++b) {
      const int64_t start = op.offsets ? integer(op.offsets, b) : b * length_;
      const int64_t length = op.offsets ? integer(op.offsets, b + 1) - start : length_;
      for (int64_t pair = 0; pair < length * length; ++pair) {
        const int64_t i = pair / length;
        const int64_t j = pair % length;
        if (!sees(i, j, length, integer(op.targets, b), op.causal, op.window, op.context)) continue;
        if (op.mask && mask_[place_in(*op.mask, {b, 0, i, j})] == 0) continue;
        for (int64_t h = 0; h < heads_; ++h) add_pair(b, start, h, i, j);
      }
    }
  }

  Sums out, d_q, d_k, d_v, d_bias, d_position_bias, d_time_bias;

 private:
  static Values read(const OptionalView& view) { return view ? values_of(*view) : Values(); }

  static int64_t integer(const OptionalView& view, int64_t index) {
    return view ? static_cast<const int64_t*>(view->data)[index] : 0;
  }

  static int64_t place_in(const TensorSpec& broadcast, const Dims& index) {
    int64_t place = 0;
    for (size_t dim = 0; dim < broadcast.sizes.size(); ++dim) {
      place = place * broadcast.sizes[dim] +
              index[4 - broadcast.sizes.size() + dim] % broadcast.sizes[dim];
    }
    return place;
  }

  [[nodiscard]] int64_t entry_in(const TensorSpec& table, int64_t entry, int64_t head) const {
    return table.sizes.size() == 2 ? entry * heads_ + head : entry;
  }

  [[nodiscard]] int64_t bucket(int64_t query, int64_t key) const {
    const int64_t elapsed =
        integer(op_.query_times ? op_.query_times : op_.times, query) - integer(op_.times, key);
    const int64_t gap = op_.clamp_gaps && elapsed < 0 ? 0 : std::abs(elapsed);
    int64_t count = 0;
    for (int64_t i = 0; op_.time_edges && i < op_.time_edges->numel(); ++i)
      count += integer(op_.time_edges, i) <= gap;
    return count;
  }

  void add_pair(int64_t b, int64_t start, int64_t h, int64_t i, int64_t j) {
    const int64_t query = (start + i) * heads_ + h;
    const int64_t key = (start + j) * heads_ + h;
    const int64_t size = op_.q.sizes.back();
    const int64_t value_size = op_.v.sizes.back();
    const auto for_each_bias = [&](auto visit) {
      if (op_.bias) visit(bias_, d_bias, place_in(*op_.bias, {b, h, i, j}));
      if (const auto& table = op_.position_bias)
        visit(position_, d_position_bias, entry_in(*table, j - i + table->sizes[0] / 2, h));
      if (const auto& table = op_.time_bias)
        visit(time_, d_time_bias, entry_in(*table, bucket(start + i, start + j), h));
    };
    double x = 0;
    for (int64_t d = 0; d < size; ++d) x += op_.alpha * q_[query * size + d] * k_[key * size + d];
    for_each_bias([&](const Values& values, Sums& /*sums*/, int64_t place) { x += values[place]; });
    const double scale = op_.scale.value_or(1 / static_cast<double>(length_));
    const double sigmoid = 1 / (1 + std::exp(-x));
    double d_x = 0;
    for (int64_t d = 0; d < value_size; ++d) {
      out.add(query * value_size + d, scale * x * sigmoid * v_[key * value_size + d]);
      d_v.add(key * value_size + d, scale * x * sigmoid * d_out_[query * value_size + d]);
      d_x += d_out_[query * value_size + d] * v_[key * value_size + d];
    }
    d_x *= scale * sigmoid * (1 + x * (1 - sigmoid));
    for (int64_t d = 0; d < size; ++d) {
      d_q.add(query * size + d, op_.alpha * d_x * k_[key * size + d]);
      d_k.add(key * size + d, op_.alpha * d_x * q_[query * size + d]);
    }
    for_each_bias(
        [&](const Values& /*values*/, Sums& sums, int64_t place) { sums.add(place, d_x); });
  }

  const HstuAttention& op_;
  int64_t heads_;
  int64_t length_;
  Values q_, k_, v_, d_out_, mask_, bias_, position_, time_;
};

}  // namespace fusegrad::testing
