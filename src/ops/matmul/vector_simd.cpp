// The SIMD loops of tiny products, and of those with a vector.
#include "core/simd.h"
#include "ops/matmul/vector.h"

namespace fusegrad::matmul::vector {
namespace FUSEGRAD_ISA_NAMESPACE {

template <class T, class Out>
void take_dots(const Task task) {
  using Value = Pack<Wide<T>>;
  constexpr int kLanes = Value::kLanes;
  // Short sums are accurate, and each starts without waiting for the last.
  constexpr int64_t kStretch = 16 * kLanes;
  const auto* a = static_cast<const T*>(task.a);
  for (int64_t column = 0; column < task.n.size; ++column) {
    const T* b = static_cast<const T*>(task.b) + column * task.n.b;
    double total = task.bias != nullptr ? widen(static_cast<const T*>(task.bias)[column]) : 0;
    for (int64_t i = 0; i < task.k.size;) {
      const auto add = [&](Value sum, int64_t at, int count) {
        return fma(Stored<T>::load(a + at, count).widen(), Stored<T>::load(b + at, count).widen(),
                   sum);
      };
      const int64_t end = lesser(i + kStretch, task.k.size);
      Value even;
      Value odd;
      for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
        even = add(even, i, kLanes);
        odd = add(odd, i + kLanes, kLanes);
      }
      for (; i < end; i += kLanes)
        even = add(even, i, static_cast<int>(lesser<int64_t>(end - i, kLanes)));
      total += (even + odd).total();
    }
    static_cast<Out*>(task.c)[column] = narrow<Out>(static_cast<Wide<T>>(total));
  }
}

template <class T, class Out>
void take_rows(const Task task) {
  using Value = Pack<Wide<T>>;
  constexpr int kLanes = Value::kLanes;
  constexpr int kRowsAtOnce = 8;
  const auto term = [&](int64_t k, int64_t column, int count, Value sum) {
    const T* row = static_cast<const T*>(task.b) + k * task.k.b;
    return fma(Stored<T>::load(row + column, count).widen(),
               widen(static_cast<const T*>(task.a)[k * task.k.a]), sum);
  };
  const auto store = [&](Value sum, int64_t column, int count) {
    if (task.bias != nullptr) {
      sum = sum + Stored<T>::load(static_cast<const T*>(task.bias) + column, count).widen();
    }
    Stored<Out>::narrow(sum).store(static_cast<Out*>(task.c) + column, count);
  };
  if (task.k.size == 1) {
    const Value factor = widen(*static_cast<const T*>(task.a));
    return for_each_vector<kLanes>(0, task.n.size, [&](int64_t column, int count) {
      store(Stored<T>::load(static_cast<const T*>(task.b) + column, count).widen() * factor, column,
            count);
    });
  }
  decltype(Value::lanes) sums[kMostColumns / kLanes];
  for (int64_t first = 0; first < task.k.size; first += kRowsAtOnce) {
    const int64_t end = lesser(first + kRowsAtOnce, task.k.size);
    for_each_vector<kLanes>(0, task.n.size, [&](int64_t column, int count) {
      auto& total = sums[column / kLanes];
      Value sum;
      for (int64_t k = first; k < end; ++k) sum = term(k, column, count, sum);
      total = first == 0 ? sum.lanes : total + sum.lanes;
      if (end == task.k.size) store(total, column, count);
    });
  }
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void run_task(DType dtype, const Task& task) {
  with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    using FUSEGRAD_ISA_NAMESPACE::take_dots;
    using FUSEGRAD_ISA_NAMESPACE::take_rows;
    if (task.takes_dots)
      return task.c_is_wide ? take_dots<T, Wide<T>>(task) : take_dots<T, T>(task);
    return task.c_is_wide ? take_rows<T, Wide<T>>(task) : take_rows<T, T>(task);
  });
}

template void run_task<kIsa>(DType, const Task&);

}  // namespace fusegrad::matmul::vector
