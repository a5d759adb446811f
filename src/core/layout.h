// Arithmetic on sizes and strides.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "fusegrad/tensor.h"

namespace fusegrad {

int64_t product(std::span<const int64_t> sizes);

Dims contiguous_strides(const Dims& sizes);

// The one stride that walks all these dimensions in row-major order, if there is one.
// Dimensions that hold at most one element between them give `if_single`.
std::optional<int64_t> flat_stride(std::span<const int64_t> sizes, std::span<const int64_t> strides,
                                   int64_t if_single);

// The stride between a tensor's rows, if they are evenly spaced and each is contiguous.
std::optional<int64_t> row_stride_of(const TensorView& view);

bool is_contiguous(const TensorView& view);

}  // namespace fusegrad
