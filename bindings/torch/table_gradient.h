// A table's gradient, dense or sparse, as a backward operator returns it.
#pragma once

#include "call.h"
#include "fusegrad/sparse.h"

namespace fusegrad::bindings {

class TableGradient {
 public:
  TableGradient(const TorchCall& call, bool wanted, bool is_sparse, const TensorSpec& table);

  // At most one of them is set.
  [[nodiscard]] OptionalOutput dense() const { return dense_ ? dense_->view : std::nullopt; }
  [[nodiscard]] SparseOutput sparse();

  // Once the operator has run. A sparse one is coalesced, and one that is not wanted is empty.
  [[nodiscard]] Tensor tensor() const;

 private:
  const TorchCall& call_;
  TensorSpec table_;
  std::optional<OptionalResult> dense_;
  std::vector<Output> ids_and_values_;
};

}  // namespace fusegrad::bindings
