// The layer's steps that treat each element by itself.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "core/sequences.h"
#include "fusegrad/context.h"

namespace fusegrad::hstu_layer {

// The result may exactly overlay an operand.
struct Pointwise {
  enum class Step : uint8_t {
    // first + second + bias, of which the last two may be absent.
    kSum,
    kSilu,
    // second * the slope of SiLU at first.
    kSiluGradient,
    // It leaves the result's used rows as they are.
    kOnlyClear,
  };

  // A matrix with adjacent columns.
  struct Operand {
    void* data = nullptr;
    int64_t stride = 0;
    // Whether it has the accumulation type of `dtype`.
    bool is_wide = false;
  };

  Step step = Step::kSum;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t columns = 0;
  Operand result;
  Operand first;
  Operand second;
  // With a stride of 0.
  Operand bias;
  // If these are jagged, the rows of no sequence are not read, and become zeros.
  Sequences sequences;

  [[nodiscard]] FUSEGRAD_INLINE bool is_used(int64_t row) const {
    return !sequences.is_jagged() || (sequences.first_row() <= row && row < sequences.end_row());
  }

  // Absent operands are zeros.
  template <class Value, class Sigmoid>
  [[nodiscard]] FUSEGRAD_INLINE Value compute(Value a, Value b, Value of_bias,
                                              Sigmoid sigmoid) const {
    if (step == Step::kSum) return a + (b + of_bias);
    const Value open = sigmoid(a);
    return step == Step::kSilu ? a * open : b * open * (a * (Value(1) - open) + Value(1));
  }
};

// Built once per instruction set.
template <Isa kIsa>
void run_rows(const Pointwise& pass, int64_t begin, int64_t end);

void run_on_gpu(const Context& context, const Pointwise& pass);

}  // namespace fusegrad::hstu_layer
