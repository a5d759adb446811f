// A product's axes, and where each of its tensors lies along them.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/staging.h"
#include "fusegrad/tensor.h"
#include "ops/matmul/contraction.h"

namespace fusegrad::matmul {

// `kOut` is the result in forward, and its gradient in backward.
enum Role : uint8_t { kA, kB, kOut, kDA, kDB };
inline constexpr int kRoles = 5;

struct Dimension {
  int64_t size = 1;
  // Whether a, b and the result span it. A gradient spans what its operand does.
  std::array<bool, 3> spans{};
  std::array<int64_t, kRoles> strides{};

  [[nodiscard]] bool is_in(Role role) const { return spans[role % 3]; }
};

struct Product {
  struct Tensor {
    const void* data = nullptr;
    bool conjugated = false;
    // A gradient of 16-bit factors may be float32.
    bool is_wide = false;
  };

  // The shapes must be multipliable. If `b_is_transposed`, b and its gradient are [n, k].
  Product(DType dtype, const Dims& a, const Dims& b, bool b_is_transposed);

  // The tensor has the shape that its role calls for.
  void place(Role role, const void* data, const Dims& strides, bool conjugated = false);

  [[nodiscard]] DType dtype_of(Role role) const {
    return tensors[role].is_wide ? DType::kFloat32 : dtype;
  }

  // A placed tensor along the dimensions that it spans.
  [[nodiscard]] OutputView view_of(Role role) const;

  // Where both factors repeat along a dimension of `result`, so does the result. It is then placed
  // anew, in scratch memory with a stride of 0 there, and its former view is returned.
  OptionalOutput drop_repeats(Role result, Role first, Role second, bool keeps_columns,
                              Staging& staging);

  // Joins the dimensions that every placed tensor can walk as one, and drops those of size 1.
  [[nodiscard]] std::vector<Dimension> merged(std::initializer_list<Role> roles) const;

  // `result` = the sum of `first` * `second` over the dimensions that it lacks, once
  // its repeats are dropped. With `keeps_columns`, its n is the columns of b, as a bias needs.
  [[nodiscard]] Contraction contraction(Role result, Role first, Role second,
                                        bool keeps_columns = false) const;

  DType dtype;
  // The batch, then the rows of a, the columns of b, and the terms.
  std::vector<Dimension> dimensions;
  std::array<Tensor, kRoles> tensors{};

 private:
  bool a_is_vector_;
  bool b_is_vector_;
  bool b_is_transposed_;
};

}  // namespace fusegrad::matmul
