// A table's gradient as the rows that a call used.
#pragma once

#include <cstdint>
#include <functional>

namespace fusegrad {

// Contiguous memory on the context's device, which overlaps no argument.
struct SparseRows {
  // [count]: each row's number, ascending. The padding row is not among them.
  int64_t* ids = nullptr;
  // [count, width], of the table's dtype.
  void* values = nullptr;
};

// An operator calls it once, when it knows how many rows occur. To learn that it waits for the
// context's stream, which therefore must not be capturing a graph.
using SparseOutput = std::function<SparseRows(int64_t count)>;

}  // namespace fusegrad
