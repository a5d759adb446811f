// The optimisers' SIMD loops.
#include "core/simd.h"
#include "ops/optimizers/update.h"

namespace fusegrad {
inline namespace FUSEGRAD_ISA_NAMESPACE {

template <class Real>
FUSEGRAD_INLINE Pack<Real> square_root(Pack<Real> value) {
  for (int i = 0; i < Pack<Real>::kLanes; ++i) {
    value.lanes[i] = fusegrad::square_root(value.lanes[i]);
  }
  return value;
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

namespace optimizers::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

// Named rows lie far apart, so these many are asked for ahead.
constexpr int kRowsAhead = 4;

// The hardware follows a long row by itself.
template <class T>
FUSEGRAD_INLINE void prefetch_row(const T* row, int64_t width) {
  for (int64_t i = 0; i < lesser<int64_t>(width, 1024 / sizeof(T)); i += 64 / sizeof(T)) {
    __builtin_prefetch(row + i, 1);
  }
}

// A row of the gradient, and the weight's row that it names.
template <class T>
class Row {
 public:
  using Real = Wide<T>;
  using Value = Pack<Real>;

  FUSEGRAD_INLINE Row(const Update& update, int64_t row, uint32_t key)
      : id(update.id_of(row)),
        weights(static_cast<T*>(update.weight) + id * update.weight_stride),
        update_(update),
        first_(row * update.width),
        key_(key + static_cast<uint32_t>(id * update.width)) {}

  [[nodiscard]] FUSEGRAD_INLINE Value grad(int64_t at, int count) const {
    if (sizeof(T) == 2 && !update_.has_wide_grad) {
      return Stored<T>::load(static_cast<const T*>(update_.grad) + first_ + at, count).widen();
    }
    return Stored<Real>::load(static_cast<const Real*>(update_.grad) + first_ + at, count).widen();
  }

  [[nodiscard]] FUSEGRAD_INLINE Value weight(int64_t at, int count) const {
    return Stored<T>::load(weights + at, count).widen();
  }

  FUSEGRAD_INLINE void store(Value weight, int64_t at, int count) const {
    if constexpr (sizeof(T) == 2) {
      Vector<uint32_t> lanes{};
      for (int i = 0; i < Value::kLanes; ++i) lanes[i] = i;
      weight = dither<T>(weight.lanes, scramble(lanes + (key_ + static_cast<uint32_t>(at))));
    }
    Stored<T>::narrow(weight).store(weights + at, count);
  }

  const int64_t id;
  T* const weights;

 private:
  const Update& update_;
  int64_t first_;
  uint32_t key_;
};

template <class T>
void run_adam(const Factors<Wide<T>> factors, const Update update, int64_t begin, int64_t end) {
  using Real = Wide<T>;
  const int64_t width = update.width;
  for (int64_t index = begin / width; index * width < end; ++index) {
    if (update.ids != nullptr && index + kRowsAhead < update.rows) {
      const Row<T> ahead(update, index + kRowsAhead, 0);
      prefetch_row(ahead.weights, width);
      prefetch_row(static_cast<Real*>(update.mean) + ahead.id * width, width);
      prefetch_row(static_cast<Real*>(update.squares) + ahead.id * width, width);
    }
    const Row<T> row(update, index, factors.key);
    Real* means = static_cast<Real*>(update.mean) + row.id * width;
    Real* all_squares = static_cast<Real*>(update.squares) + row.id * width;
    const auto step = [&](int64_t at, int count) __attribute__((always_inline)) {
      auto weight = row.weight(at, count);
      auto mean = Stored<Real>::load(means + at, count).widen();
      auto squares = Stored<Real>::load(all_squares + at, count).widen();
      factors.adam(row.grad(at, count), weight, mean, squares);
      Stored<Real>::narrow(mean).store(means + at, count);
      Stored<Real>::narrow(squares).store(all_squares + at, count);
      row.store(weight, at, count);
    };
    for_each_vector<Stored<T>::kLanes>(greater<int64_t>(begin - index * width, 0),
                                       lesser(end - index * width, width), step);
  }
}

template <class T>
void run_adagrad(const Factors<Wide<T>> factors, const Update update, int64_t begin, int64_t end) {
  using Real = Wide<T>;
  constexpr int kLanes = Stored<T>::kLanes;
  // Short sums are accurate.
  constexpr int64_t kStretch = 32 * kLanes;
  const int64_t width = update.width;
  auto* sums = static_cast<Real*>(update.squares);
  for (int64_t index = begin / width; index * width < end; ++index) {
    if (update.ids != nullptr && index + kRowsAhead < update.rows) {
      const Row<T> ahead(update, index + kRowsAhead, 0);
      prefetch_row(ahead.weights, width);
      prefetch_row(sums + ahead.id, 1);
    }
    const Row<T> row(update, index, factors.key);
    double total = 0;
    for (int64_t from = 0; from < width; from += kStretch) {
      Pack<Real> squares;
      for_each_vector<kLanes>(from, lesser(from + kStretch, width), [&](int64_t at, int count) {
        const auto grad = row.grad(at, count);
        squares = fma(grad, grad, squares);
      });
      total += squares.total();
    }
    const Real rate = factors.adagrad(static_cast<Real>(total), width, sums[row.id]);
    for_each_vector<kLanes>(
        0, width, [&](int64_t at, int count) __attribute__((always_inline)) {
          row.store(row.weight(at, count) * factors.decay - row.grad(at, count) * rate, at, count);
        });
  }
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa>
void run_range(DType dtype, bool is_adam, const void* factors, const Update& update, int64_t begin,
               int64_t end) {
  with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto run =
        is_adam ? FUSEGRAD_ISA_NAMESPACE::run_adam<T> : FUSEGRAD_ISA_NAMESPACE::run_adagrad<T>;
    run(*static_cast<const Factors<Wide<T>>*>(factors), update, begin, end);
  });
}

template void run_range<kIsa>(DType, bool, const void*, const Update&, int64_t, int64_t);

}  // namespace optimizers::cpu
}  // namespace fusegrad
