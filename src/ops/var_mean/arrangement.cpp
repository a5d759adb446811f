#include "ops/var_mean/arrangement.h"

#include <algorithm>
#include <numeric>

namespace fusegrad::var_mean {
namespace {

// Fills the shape from the inside out. False if dimensions are left over.
bool fit_shape(Arrangement& arrangement, const Dims& sizes) {
  size_t left = arrangement.order.size();
  const auto take = [&](bool reduced) {
    int64_t size = 1;
    for (; left > 0; --left) {
      const size_t dim = arrangement.order[left - 1];
      if (arrangement.reduced[dim] != reduced && sizes[dim] != 1) break;
      size *= sizes[dim];
    }
    return size;
  };
  arrangement.shape.inner = take(true);
  arrangement.row_dims = left;
  arrangement.shape.kept = take(false);
  arrangement.shape.strided = take(true);
  arrangement.shape.outer = take(false);
  return left == 0;
}

}  // namespace

TensorView Arrangement::of_input(const TensorView& view) const {
  TensorView arranged = view;
  for (size_t i = 0; i < order.size(); ++i) {
    arranged.sizes[i] = view.sizes[order[i]];
    arranged.strides[i] = view.strides[order[i]];
  }
  return arranged;
}

TensorView Arrangement::of_results(const TensorView& view) const {
  TensorView full = view;
  for (size_t dim = 0; dim < reduced.size() && view.sizes.size() < reduced.size(); ++dim) {
    if (!reduced[dim]) continue;
    full.sizes.insert(full.sizes.begin() + static_cast<ptrdiff_t>(dim), 1);
    full.strides.insert(full.strides.begin() + static_cast<ptrdiff_t>(dim), 0);
  }
  return of_input(full);
}

Arrangement arrange(const TensorView& input, const std::vector<bool>& reduced) {
  Arrangement arrangement{std::vector<size_t>(reduced.size()), reduced};
  auto& order = arrangement.order;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return input.strides[a] > input.strides[b]; });
  if (input.numel() == 0 || !fit_shape(arrangement, input.sizes)) {
    std::stable_partition(order.begin(), order.end(), [&](size_t dim) { return !reduced[dim]; });
    fit_shape(arrangement, input.sizes);
  }
  return arrangement;
}

}  // namespace fusegrad::var_mean
