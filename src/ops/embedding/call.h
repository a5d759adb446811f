// One call of an embedding operator: its staged arguments, and the sums that make its gradients.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "core/staging.h"
#include "fusegrad/embedding.h"
#include "ops/embedding/passes.h"
#include "ops/embedding/plan.h"

namespace fusegrad::embedding {

// result[v] = the sum of factors[p] * rows[p / group] over the positions p whose id is v. The
// factors have no `scales`.
struct TableSum {
  Ids ids;
  Rows rows;
  int64_t group = 1;
  Factors factors;
  int64_t padding_idx = kNoPadding;
  bool divides_by_count = false;
  // Whether `rows` have the accumulation dtype, and not the table's.
  bool has_wide_rows = false;
  // If set, position p adds rows[sources[p]], and `group` is 1.
  const uint32_t* sources = nullptr;

  // If set, the sum is the gradient of this table's rows over max(|row|, eps), and the result is
  // that of the rows themselves.
  std::optional<Rows> normalized_table;
  double eps = 0;
};

// Stands for the address of rows of `wider` elements among the `address_bits` of rows of `dtype`.
inline uint64_t address_bits_as(DType dtype, DType wider, const void* data) {
  return reinterpret_cast<uintptr_t>(data) / (size_of(wider) / size_of(dtype));
}

// Inputs must be staged before outputs, and every view must outlive this object.
class TableCall {
 public:
  TableCall(Check check, const Context& context, DType dtype, int64_t width);

  // On the CPU, throws for an id outside [0, limit), unless it is a gap or `is_unread(position)`.
  Ids read_ids(const char* name, const TensorView& view, int64_t limit, bool has_gaps = false,
               const std::function<bool(int64_t)>& is_unread = {});
  // The last dimension is the width.
  Rows read_rows(const char* name, const TensorView& view);

  // Each fills a contiguous result.
  void sum_into_table(const TableSum& sum, void* table);
  // result[b] = the sum of factors[p] * table[ids[p]] over the b-th of `bags` equal parts of the
  // ids. There `kOwnRow` names own_rows[b].
  void sum_into_bags(const Ids& ids, Rows table, Rows own_rows, const Factors& factors,
                     int64_t bags, void* result, DType result_dtype);

  template <class Pass>
  void run(const Pass& pass) const {
    embedding::run(context_, dtype_, pass);
  }

  Staging staging;

 private:
  [[nodiscard]] Plan plan(const Problem& problem) const;
  [[nodiscard]] Results results_in(void* data, DType dtype) const;
  void sum_privately(const TableSum& sum, const Plan& plan, void* table);
  void sort_and_sum(const TableSum& sum, const Plan& plan, const Results& results, void* cleared,
                    int64_t cleared_bytes);
  void sum_runs(const Terms& terms, DType dtype, const Plan& plan, const Results& results);

  Check check_;
  const Context& context_;
  DType dtype_;
  int64_t width_;
};

}  // namespace fusegrad::embedding
