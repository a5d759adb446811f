// One forward or backward call: its staged arguments, its survey, and its walks over the logits.
#pragma once

#include <cstdint>

#include "core/staging.h"
#include "ops/linear_cross_entropy/passes.h"
#include "ops/linear_cross_entropy/plan.h"

namespace fusegrad::cross_entropy {

// Where a walk leaves its sums, or null: contiguous, and of the accumulation type. Times the unit,
// they are gradients. The input's rows are packed.
struct SlopeSums {
  void* input = nullptr;
  void* weight = nullptr;
  void* bias = nullptr;

  [[nodiscard]] bool any() const {
    return input != nullptr || weight != nullptr || bias != nullptr;
  }
};

struct LossCall {
  // Stages the inputs and surveys the targets. `taken` are the gradients that its walk will give.
  LossCall(const Context& context, const Gemm& gemm, const LinearCrossEntropy& op,
           LinearCrossEntropy::Ahead taken, const TensorView* d_loss);

  // Of the accumulation type.
  void* allocate(int64_t elements) { return staging.allocate(elements * size_of(wide)); }

  // Contiguous and aligned memory for an output.
  void* write(const char* name, const OutputView& view);

  // In the plan's dtype and with its padding.
  Matrix head();
  // Fills `to`, likewise, with the input's rows from the place `first` on.
  void pack_input(const Matrix& to, int64_t first, int64_t count) const;

  const Context& context;
  const Gemm& gemm;
  const LinearCrossEntropy& op;
  DType wide;
  Staging staging;
  Rule rule;
  Packing packing;
  void* unit = nullptr;
  // On the CPU, its rows are only those that count.
  Problem problem;
  Plan plan;

 private:
  Matrix read_rows(const char* name, const TensorView& view);
  const void* read_by_class(const char* name, const OptionalView& view);
  void survey(const void* targets);

  Matrix input_;
  Matrix weight_;
};

Tallies walk_chunks(LossCall& call, const SlopeSums& sums);

}  // namespace fusegrad::cross_entropy
