// Argument checks whose errors name the operator, the argument, what was expected and what came.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "core/floats.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

template <class T>
void print(std::ostream& out, const T& value) {
  if constexpr (std::is_same_v<T, DType>) {
    out << name_of(value);
  } else if constexpr (std::is_same_v<T, Dims>) {
    out << '[';
    for (size_t i = 0; i < value.size(); ++i) out << (i == 0 ? "" : ", ") << value[i];
    out << ']';
  } else {
    out << value;
  }
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (print(out, parts), ...);
  return out.str();
}

// A bad argument that is a position which does not exist, such as a dimension or a row.
struct IndexError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct Check {
  const char* op;

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... message) const {
    throw std::invalid_argument(text(op, ": ", message...));
  }

  template <class... Parts>
  void operator()(bool holds, const Parts&... message) const {
    if (!holds) [[unlikely]] {
      fail(message...);
    }
  }

  template <class... Parts>
  [[noreturn]] void fail_as_index(const Parts&... message) const {
    throw IndexError(text(op, ": ", message...));
  }

  void dim(int64_t value, int64_t rank) const {
    if (-rank <= value && value < rank) return;
    fail_as_index("dim must be in [", -rank, ", ", rank - 1, "], but is ", value);
  }

  void floating(const char* name, const TensorSpec& tensor) const {
    (*this)(is_floating(tensor.dtype), name,
            " must be float16, bfloat16, float32 or float64, but is ", tensor.dtype);
  }

  void integral(const char* name, const TensorSpec& tensor) const {
    dtype(name, tensor, DType::kInt32, DType::kInt64);
  }

  void rank(const char* name, const TensorSpec& tensor, size_t expected) const {
    (*this)(tensor.sizes.size() == expected, name, " must have ", expected,
            " dimensions, but has shape ", tensor.sizes);
  }

  void has_data(const char* name, const TensorView& view) const {
    const auto address = reinterpret_cast<uintptr_t>(view.data);
    (*this)(view.numel() == 0 || (address != 0 && address % size_of(view.dtype) == 0), name,
            " must point to aligned ", view.dtype, " elements, but points to ", view.data);
  }

  void shape(const char* name, const TensorSpec& tensor, const Dims& expected) const {
    (*this)(tensor.sizes == expected, name, " must have shape ", expected, ", but has ",
            tensor.sizes);
  }

  void dtype(const char* name, const TensorSpec& tensor, DType expected, DType or_else) const {
    if (tensor.dtype == expected || tensor.dtype == or_else) return;
    fail(name, " must be ", expected, or_else == expected ? "" : text(" or ", or_else), ", but is ",
         tensor.dtype);
  }

  void matches(const char* name, const TensorSpec& tensor, const TensorSpec& expected) const {
    shape(name, tensor, expected.sizes);
    dtype(name, tensor, expected.dtype, expected.dtype);
  }

  void eps(double value) const {
    (*this)(value >= 0, "eps must not be negative or NaN, but is ", value);
  }

  void dropout_ratio(double value) const {
    (*this)(value >= 0 && value <= 1, "dropout_ratio must be in [0, 1], but is ", value);
  }

  void padding_idx(int64_t value, int64_t rows) const {
    (*this)(-1 <= value && value < rows, "padding_idx must be -1 or in [0, ", rows, "), but is ",
            value);
  }
};

}  // namespace fusegrad
