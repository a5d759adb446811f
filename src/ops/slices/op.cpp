#include <algorithm>
#include <numeric>
#include <span>
#include <string>

#include "core/layout.h"
#include "core/staging.h"
#include "fusegrad/slices.h"
#include "ops/slices/pass.h"

namespace fusegrad {
namespace {

using slices::Axes;
using slices::kAlong;
using slices::kInner;
using slices::Part;
using slices::Pass;

constexpr Check kOneSlice{"slice_backward"};
constexpr Check kManySlices{"slices"};

// Checks the input, and gives the sliced dimension counted from the front.
size_t sliced_dim(const Check& check, const TensorSpec& input, int64_t dim) {
  int64_t bytes = size_of(input.dtype);
  for (const int64_t size : input.sizes) {
    check(size >= 0, "input_sizes must not be negative, but is ", input.sizes);
    check(!__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes),
          "input_sizes must describe fewer than 2^63 bytes, but is ", input.sizes);
  }
  const auto rank = std::ssize(input.sizes);
  check(rank > 0, "input_sizes must have at least one dimension, but is []");
  check.dim(dim, rank);
  return (dim + rank) % rank;
}

Part positions_of(const Check& check, const SliceRange& range, int64_t size) {
  check(range.step > 0, "step must be positive, but is ", range.step);
  const auto clamped = [&](int64_t bound) {
    return std::clamp<int64_t>(bound < 0 ? bound + size : bound, 0, size);
  };
  const int64_t start = clamped(range.start.value_or(0));
  const int64_t length = clamped(range.end.value_or(size)) - start;
  // Rounding up by adding the step could overflow.
  const int64_t count = length > 0 ? (length - 1) / range.step + 1 : 0;
  return {start, count > 1 ? range.step : 1, count};
}

TensorSpec spec_of(const Part& part, TensorSpec input, size_t dim) {
  input.sizes[dim] = part.count;
  return input;
}

// If the dimensions on each side of `dim` can be walked as one.
std::optional<Axes> byte_strides(const TensorView& view, size_t dim) {
  const std::span sizes(view.sizes);
  const std::span strides(view.strides);
  const auto outer = flat_stride(sizes.first(dim), strides.first(dim), 0);
  const auto inner = flat_stride(sizes.subspan(dim + 1), strides.subspan(dim + 1), 1);
  if (!outer || !inner) return std::nullopt;
  // A dimension of one element may have any stride; this one lets it merge with those after it.
  const int64_t along = sizes[dim] > 1 ? strides[dim] : *inner * product(sizes.subspan(dim + 1));
  const int64_t bytes = size_of(view.dtype);
  return Axes{*outer * bytes, along * bytes, *inner * bytes};
}

Axes contiguous_byte_strides(const Axes& sizes, DType dtype) {
  const int64_t bytes = size_of(dtype);
  return {sizes[kAlong] * sizes[kInner] * bytes, sizes[kInner] * bytes, bytes};
}

// May say no to parts that interleave and never meet, which costs only some arithmetic.
bool are_disjoint(const std::vector<Part>& parts) {
  for (auto part = parts.begin(); part != parts.end(); ++part) {
    for (auto later = part + 1; later != parts.end() && later->start < part->end(); ++later) {
      if ((later->start - part->start) % std::gcd(part->step, later->step) == 0) return false;
    }
  }
  return true;
}

// Without steps, a slice of [size, inner] is one of [size * inner], whose runs are longer.
void merge_inner_axis(Pass& pass) {
  const int64_t inner = pass.sizes[kInner];
  const auto is_flat = [&](const Axes& strides) {
    return strides[kAlong] == strides[kInner] * inner;
  };
  const auto merges = [&](const Part& part) { return part.step == 1 && is_flat(part.strides); };
  if (!is_flat(pass.strides) || !std::all_of(pass.parts.begin(), pass.parts.end(), merges)) return;
  pass.sizes[kAlong] *= inner;
  pass.sizes[kInner] = 1;
  pass.strides[kAlong] = pass.strides[kInner];
  for (Part& part : pass.parts) {
    part.start *= inner;
    part.count *= inner;
    part.strides[kAlong] = part.strides[kInner];
  }
}

struct Gradient {
  std::string name;
  const TensorView* view;
  SliceRange range;
};

void sum_into(const Check& check, const Context& context, const TensorSpec& input, size_t dim,
              const std::vector<Gradient>& grads, const OutputView& out) {
  check.matches("out", out, input);
  const std::span sizes(input.sizes);
  Pass pass{.dtype = input.dtype,
            .sizes = {product(sizes.first(dim)), sizes[dim], product(sizes.subspan(dim + 1))}};
  Staging staging(check, context);
  for (const auto& [name, grad, range] : grads) {
    Part part = positions_of(check, range, sizes[dim]);
    check.matches(name.c_str(), *grad, spec_of(part, input, dim));
    if (grad->numel() == 0) continue;
    const auto strides = byte_strides(*grad, dim);
    part.data = static_cast<const char*>(staging.read(name.c_str(), *grad, strides.has_value()));
    part.strides =
        strides.value_or(contiguous_byte_strides({0, part.count, pass.sizes[kInner]}, pass.dtype));
    pass.parts.push_back(part);
  }
  if (input.numel() == 0) return;

  const auto strides = byte_strides(out, dim);
  pass.result = static_cast<char*>(staging.write("out", out, strides.has_value()));
  pass.strides = strides && pass.result == out.data
                     ? *strides
                     : contiguous_byte_strides(pass.sizes, pass.dtype);
  std::stable_sort(pass.parts.begin(), pass.parts.end(),
                   [](const Part& a, const Part& b) { return a.start < b.start; });
  pass.disjoint = are_disjoint(pass.parts);
  merge_inner_axis(pass);
  if (context.device == Device::kCpu) {
    slices::cpu::run(context, pass);
  } else if constexpr (kCudaBuilt) {
    slices::gpu::run(context, pass);
  }
  staging.deliver();
}

}  // namespace

TensorSpec infer(const Slice& op) {
  kOneSlice.floating("grad", op.input);
  const size_t dim = sliced_dim(kOneSlice, op.input, op.dim);
  return spec_of(positions_of(kOneSlice, op.range, op.input.sizes[dim]), op.input, dim);
}

std::vector<TensorSpec> infer(const Slices& op) {
  kManySlices.floating("grads", op.input);
  const size_t dim = sliced_dim(kManySlices, op.input, op.dim);
  std::vector<TensorSpec> specs;
  specs.reserve(op.ranges.size());
  for (const SliceRange& range : op.ranges) {
    specs.push_back(spec_of(positions_of(kManySlices, range, op.input.sizes[dim]), op.input, dim));
  }
  return specs;
}

void backward(const Context& context, const Slice& op, const TensorView& grad,
              const OutputView& d_input) {
  infer(op);
  sum_into(kOneSlice, context, op.input, sliced_dim(kOneSlice, op.input, op.dim),
           {{"grad", &grad, op.range}}, d_input);
}

void backward(const Context& context, const Slices& op, const std::vector<OptionalView>& grads,
              const OutputView& d_input) {
  infer(op);
  kManySlices(grads.size() == op.ranges.size(), "grads must have one entry for each of ",
              op.ranges.size(), " ranges, but has ", grads.size());
  std::vector<Gradient> present;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (const OptionalView& grad = grads[i]) {
      present.push_back({"grad " + std::to_string(i), &*grad, op.ranges[i]});
    }
  }
  sum_into(kManySlices, context, op.input, sliced_dim(kManySlices, op.input, op.dim), present,
           d_input);
}

}  // namespace fusegrad
