// Views of memory that the caller owns.
#pragma once

#include <cstdint>
#include <optional>

#include "fusegrad/dims.h"

namespace fusegrad {

enum class DType : uint8_t {
  kUInt8,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  // For the products alone: a real part, then an imaginary part.
  kComplex64,
  kComplex128,
};

// Bytes in one element.
int size_of(DType dtype);
const char* name_of(DType dtype);

// What an operator needs to know to validate an argument, and what it tells of an output.
struct TensorSpec {
  DType dtype = DType::kFloat32;
  Dims sizes;

  [[nodiscard]] int64_t numel() const;
  bool operator==(const TensorSpec&) const = default;
};

// An input. Strides count elements and may be zero or negative.
struct TensorView : TensorSpec {
  const void* data = nullptr;
  Dims strides;

  TensorView() = default;
  // A contiguous, row-major tensor.
  TensorView(const void* data, TensorSpec spec);
  TensorView(const void* data, TensorSpec spec, Dims strides);
};

// An output. It may overlap the inputs, but not itself.
struct OutputView : TensorView {
  OutputView() = default;
  OutputView(void* data, TensorSpec spec);
  OutputView(void* data, TensorSpec spec, Dims strides);

  [[nodiscard]] void* mutable_data() const { return const_cast<void*>(data); }
};

using OptionalView = std::optional<TensorView>;
using OptionalOutput = std::optional<OutputView>;

}  // namespace fusegrad
