#include "fusegrad/tensor.h"

#include <utility>

#include "core/check.h"
#include "core/layout.h"

namespace fusegrad {
namespace {

void check_sizes(const TensorView& view) {
  const Check check{"TensorView"};
  check(view.strides.size() == view.sizes.size(), "sizes ", view.sizes,
        " need as many strides, but got ", view.strides);
  for (const int64_t size : view.sizes) {
    check(size >= 0, "sizes must not be negative, but are ", view.sizes);
  }
}

}  // namespace

int size_of(DType dtype) {
  switch (dtype) {
    case DType::kUInt8: return 1;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kInt32:
    case DType::kFloat32: return 4;
    case DType::kInt64:
    case DType::kFloat64:
    case DType::kComplex64: return 8;
    case DType::kComplex128: return 16;
  }
  return 0;
}

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kUInt8: return "uint8";
    case DType::kInt32: return "int32";
    case DType::kInt64: return "int64";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kFloat32: return "float32";
    case DType::kFloat64: return "float64";
    case DType::kComplex64: return "complex64";
    case DType::kComplex128: return "complex128";
  }
  return "unknown";
}

int64_t TensorSpec::numel() const { return product(sizes); }

TensorView::TensorView(const void* data, TensorSpec spec)
    : TensorSpec(std::move(spec)), data(data), strides(contiguous_strides(sizes)) {
  check_sizes(*this);
}

TensorView::TensorView(const void* data, TensorSpec spec, Dims strides)
    : TensorSpec(std::move(spec)), data(data), strides(std::move(strides)) {
  check_sizes(*this);
}

OutputView::OutputView(void* data, TensorSpec spec) : TensorView(data, std::move(spec)) {}

OutputView::OutputView(void* data, TensorSpec spec, Dims strides)
    : TensorView(data, std::move(spec), std::move(strides)) {}

}  // namespace fusegrad
