#include "table_gradient.h"

namespace fusegrad::bindings {

TableGradient::TableGradient(const TorchCall& call, bool wanted, bool is_sparse,
                             const TensorSpec& table)
    : call_(call), table_(table) {
  if (!wanted || !is_sparse) dense_ = call.output_if(wanted, table);
}

SparseOutput TableGradient::sparse() {
  if (dense_) return {};
  return [this](int64_t count) -> SparseRows {
    ids_and_values_ = {call_.output({DType::kInt64, {1, count}}),
                       call_.output({table_.dtype, {count, table_.sizes[1]}})};
    return {static_cast<int64_t*>(ids_and_values_[0].view.mutable_data()),
            ids_and_values_[1].view.mutable_data()};
  };
}

Tensor TableGradient::tensor() const {
  if (dense_) return dense_->tensor;
  return dispatch("aten::_sparse_coo_tensor_unsafe", "", ids_and_values_.at(0).tensor,
                  ids_and_values_.at(1).tensor, IntList(table_.sizes.begin(), table_.sizes.end()),
                  std::nullopt, std::nullopt, std::nullopt, std::nullopt, std::optional(true));
}

}  // namespace fusegrad::bindings
