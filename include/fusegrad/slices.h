// The gradients of slices of a tensor. The slices themselves are views, and need no operator.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// As Python's start:end:step. A negative bound counts from the end, and one that lies outside the
// dimension is moved to its edge. The step must be positive.
struct SliceRange {
  std::optional<int64_t> start{};
  std::optional<int64_t> end{};
  int64_t step = 1;
};

struct Slice {
  TensorSpec input;
  // A negative one counts from the end.
  int64_t dim = 0;
  SliceRange range{};
};

// Any number of slices along one dimension. They may overlap or leave gaps.
struct Slices {
  TensorSpec input;
  int64_t dim = 0;
  std::vector<SliceRange> ranges{};
};

// Validate the arguments and give the shape and dtype of each slice, and so of its gradient.
TensorSpec infer(const Slice& op);
std::vector<TensorSpec> infer(const Slices& op);

// Fills `d_input` with `grad` inside the slice and with zeros outside it.
void backward(const Context& context, const Slice& op, const TensorView& grad,
              const OutputView& d_input);

// Takes one gradient for each range; an absent one counts as zero. Where ranges overlap, the sum
// is taken in float32 (float64 for float64) and rounded once. Every device gives the same bits.
void backward(const Context& context, const Slices& op, const std::vector<OptionalView>& grads,
              const OutputView& d_input);

}  // namespace fusegrad
