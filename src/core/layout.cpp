#include "core/layout.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace fusegrad {

int64_t product(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

Dims contiguous_strides(const Dims& sizes) {
  Dims strides(sizes.size());
  int64_t stride = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

std::optional<int64_t> flat_stride(std::span<const int64_t> sizes, std::span<const int64_t> strides,
                                   int64_t if_single) {
  if (product(sizes) <= 1) return if_single;
  int64_t stride = 0;
  int64_t inner = 1;
  for (size_t dim = sizes.size(); dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    if (inner == 1) stride = strides[dim];
    if (strides[dim] != stride * inner) return std::nullopt;
    inner *= sizes[dim];
  }
  return stride;
}

std::optional<int64_t> row_stride_of(const TensorView& view) {
  const size_t row_dims = view.sizes.size() - 1;
  const int64_t width = view.sizes.back();
  if (width > 1 && view.strides.back() != 1) return std::nullopt;
  return flat_stride(std::span(view.sizes).first(row_dims), std::span(view.strides).first(row_dims),
                     width);
}

bool is_contiguous(const TensorView& view) { return flat_stride(view.sizes, view.strides, 1) == 1; }

}  // namespace fusegrad
