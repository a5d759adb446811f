// The row sum's SIMD loop.
#include "ops/matmul/sum_rows_simd.h"

#include "core/simd.h"

namespace fusegrad::matmul {
namespace FUSEGRAD_ISA_NAMESPACE {

// Rows that are summed in registers before they join the running sums.
constexpr int kBatch = 8;

template <int kRows, class T>
FUSEGRAD_INLINE Pack<Wide<T>> sum_of(const T* from, int64_t stride, int count) {
  if constexpr (kRows == 1) {
    return Stored<T>::load(from, count).widen();
  } else {
    return sum_of<kRows / 2>(from, stride, count) +
           sum_of<kRows / 2>(from + kRows / 2 * stride, stride, count);
  }
}

template <int kRows, class T>
FUSEGRAD_INLINE void add_rows(const T* from, int64_t stride, int64_t width, Wide<T>* sums) {
  using Sums = Stored<Wide<T>>;
  constexpr int kLanes = Sums::kLanes;
  const auto added = [&](int64_t at, int count) __attribute__((always_inline)) {
    return Sums::narrow(Sums::load(sums + at, kLanes).widen() +
                        sum_of<kRows>(from + at, stride, count));
  };
  if (width < kLanes) return added(0, static_cast<int>(width)).store(sums, kLanes);
  // Partial loads are slow, so the last vector overlaps the one before, and repeats its sums.
  const Sums last = added(width - kLanes, kLanes);
  for (int64_t at = 0; at + kLanes < width; at += kLanes)
    added(at, kLanes).store(sums + at, kLanes);
  last.store(sums + width - kLanes, kLanes);
}

template <class Out>
void store(const Wide<Out>* sums, int64_t width, void* out) {
  constexpr int kLanes = Stored<Out>::kLanes;
  for (int64_t at = 0; at < width; at += kLanes) {
    Stored<Out>::narrow(Stored<Wide<Out>>::load(sums + at, kLanes).widen())
        .store(static_cast<Out*>(out) + at, static_cast<int>(lesser<int64_t>(kLanes, width - at)));
  }
}

template <class T>
void sum(const SumRows& task, int64_t fold) {
  using Real = Wide<T>;
  const int64_t width = task.columns * fold;
  const int64_t stride = task.row_stride * fold;
  const int64_t rows = task.rows / fold;
  const auto* in = static_cast<const T*>(task.in);
  alignas(64) Real sums[kMostTaskColumns];
  __builtin_memset(sums, 0, round_up<int64_t>(width, Stored<T>::kLanes) * sizeof(Real));
  int64_t row = 0;
  for (; row + kBatch <= rows; row += kBatch)
    add_rows<kBatch>(in + row * stride, stride, width, sums);
  for (; row + 2 <= rows; row += 2) add_rows<2>(in + row * stride, stride, width, sums);
  if (row < rows) add_rows<1>(in + row * stride, stride, width, sums);
  if (task.rows % fold != 0) {
    add_rows<1>(in + rows * stride, stride, task.rows % fold * task.columns, sums);
  }
  for (int64_t half = width / 2; half >= task.columns; half /= 2) {
    for (int64_t j = 0; j < half; ++j) sums[j] += sums[half + j];
  }
  if constexpr (std::is_same_v<Real, float>) {
    if (task.out_dtype == DType::kFloat16) return store<Float16>(sums, task.columns, task.out);
    if (task.out_dtype == DType::kBFloat16) return store<BFloat16>(sums, task.columns, task.out);
  }
  store<Real>(sums, task.columns, task.out);
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void sum_task(const SumRows& task, int64_t fold) {
  with_float_type(task.dtype,
                  [&](auto zero) { FUSEGRAD_ISA_NAMESPACE::sum<decltype(zero)>(task, fold); });
}

template void sum_task<kIsa>(const SumRows&, int64_t);

}  // namespace fusegrad::matmul
