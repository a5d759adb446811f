// A norm and its gradient, straight from their definitions.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/philox.h"
#include "fusegrad/norm.h"
#include "support.h"

namespace fusegrad::testing {

// Over consecutive runs of `width` values.
struct ReferenceNorm {
  int64_t width;
  bool centered;
  Values mean;
  Values var;
  Values deviation;
  Values normalized;

  ReferenceNorm(const Values& source, int64_t width, double eps, bool centered = true)
      : width(width), centered(centered) {
    for (size_t first = 0; first < source.size(); first += width) {
      const auto at = [&](int64_t i) { return source[first + i]; };
      const double center = centered ? average(at) : 0;
      mean.push_back(center);
      var.push_back(average([&](int64_t i) { return std::pow(at(i) - center, 2); }));
      deviation.push_back(std::sqrt(var.back() + eps));
      for (int64_t i = 0; i < width; ++i) normalized.push_back((at(i) - center) / deviation.back());
    }
  }

  [[nodiscard]] Values backward(const Values& d_normalized) const {
    Values d_source;
    for (size_t first = 0; first < normalized.size(); first += width) {
      const auto g = [&](int64_t i) { return d_normalized[first + i]; };
      const double mean_g = centered ? average(g) : 0;
      const double along = average([&](int64_t i) { return g(i) * normalized[first + i]; });
      for (int64_t i = 0; i < width; ++i) {
        d_source.push_back((g(i) - mean_g - along * normalized[first + i]) /
                           deviation[first / width]);
      }
    }
    return d_source;
  }

  template <class Term>
  [[nodiscard]] double average(Term term) const {
    long double sum = 0;
    for (int64_t i = 0; i < width; ++i) sum += term(i);
    return static_cast<double>(sum / width);
  }
};

// A norm with its weight and bias, and the gradients that `d_y` gives.
struct ReferenceAffineNorm : ReferenceNorm {
  Values y;
  Values d_source;
  Values d_weight;
  Values d_bias;

  // `op` has the weight, bias, eps and kind.
  template <class Op>
  ReferenceAffineNorm(const Op& op, const Values& source, int64_t width, const Values& d_y,
                      double weight_offset = 0)
      : ReferenceNorm(source, width, op.eps, op.kind == NormKind::kLayer),
        d_weight(width),
        d_bias(width) {
    const Values weight = op.weight ? values_of(*op.weight) : Values();
    const Values bias = op.bias ? values_of(*op.bias) : Values(width);
    Values d_normalized;
    for (size_t i = 0; i < source.size(); ++i) {
      const size_t column = i % width;
      const double scale = op.weight ? weight[column] + weight_offset : 1;
      y.push_back(normalized[i] * scale + bias[column]);
      d_normalized.push_back(d_y[i] * scale);
      d_weight[column] += d_y[i] * normalized[i];
      d_bias[column] += d_y[i];
    }
    d_source = backward(d_normalized);
  }
};

struct ReferenceDropout {
  Values mask;
  // What dropout multiplies each element by.
  Values factors;

  ReferenceDropout(int64_t rows, int64_t columns, double ratio, uint64_t seed) {
    const auto threshold = static_cast<uint32_t>(std::lround(ratio * 65536));
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        const uint32_t bit = draw_mask_byte(seed, row, column / 8, threshold) & 1U << column % 8;
        if (column % 8 == 0) mask.push_back(0);
        mask.back() += bit;
        factors.push_back(bit != 0 ? 1 / (1 - ratio) : 0);
      }
    }
    if (ratio == 0) mask = {0};
  }
};

}  // namespace fusegrad::testing
