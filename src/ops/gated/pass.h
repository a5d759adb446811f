// One direction of the gate, over matrices with adjacent columns.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "fusegrad/gated.h"

namespace fusegrad::gated {

using Activation = Gated::Activation;

struct Matrix {
  void* data = nullptr;
  int64_t stride = 0;

  template <class T>
  [[nodiscard]] FUSEGRAD_INLINE T* at(int64_t row, int64_t column) const {
    return static_cast<T*>(data) + row * stride + column;
  }
};

// An output may exactly overlay an input.
struct Pass {
  DType dtype = DType::kFloat32;
  Activation activation = Activation::kSilu;
  int64_t rows = 0;
  int64_t columns = 0;
  Matrix gate;
  Matrix up;
  // Only in backward.
  Matrix d_out;
  // activation(gate) times `up`, or in backward times `d_out`, which gives the gradient of `up`.
  Matrix product;
  // In backward, either output may be absent.
  Matrix d_gate;

  [[nodiscard]] bool is_backward() const { return d_out.data != nullptr; }
};

// Calls `visit` with the pass's activation and whether it is backward, as constants.
template <class Visit>
auto with_step(const Pass& pass, Visit visit) {
  const auto with_direction = [&](auto activation) {
    return pass.is_backward() ? visit(activation, std::true_type{})
                              : visit(activation, std::false_type{});
  };
  using enum Gated::Activation;
  switch (pass.activation) {
    case kGelu: return with_direction(std::integral_constant<Activation, kGelu>{});
    case kGeluTanh: return with_direction(std::integral_constant<Activation, kGeluTanh>{});
    default: return with_direction(std::integral_constant<Activation, kSilu>{});
  }
}

// Takes the elements [begin, end), counted row by row. Built once per instruction set.
template <Isa kIsa>
void run_elements(const Pass& pass, int64_t begin, int64_t end);

void run_on_gpu(const Context& context, const Pass& pass);

}  // namespace fusegrad::gated
