// The embedding passes' SIMD loops.
#include "core/simd.h"
#include "ops/embedding/passes.h"
#include "ops/embedding/plan.h"

namespace fusegrad::embedding::cpu {
namespace FUSEGRAD_ISA_NAMESPACE {

// The vectors of sums that stay in registers.
constexpr int kHeld = 8;
// Terms that are summed apart first, so that equal ones do not round alike all along a chunk.
constexpr int kBatch = 16;
// Rows come in no order that the hardware could foresee, so these many are asked for ahead.
constexpr int kRowsAhead = 8;

// The hardware follows a long row by itself.
FUSEGRAD_INLINE void prefetch_row(const void* row, int64_t bytes) {
  for (int64_t i = 0; i < lesser<int64_t>(bytes, 1024); i += 64) {
    __builtin_prefetch(static_cast<const char*>(row) + i);
  }
}

template <class T>
FUSEGRAD_INLINE Pack<Wide<T>> load(const T* from, int count = Stored<T>::kLanes) {
  return Stored<T>::load(from, count).widen();
}

// One run's terms. More than `kRowsAhead` others follow them in memory.
template <class T>
struct Summed {
  using Real = Wide<T>;
  static constexpr int kLanes = Stored<T>::kLanes;

  const Term<Real>* first;
  const Term<Real>* last;
  int64_t width;
  double inverse_count;

  template <int kVectors>
  FUSEGRAD_INLINE void add(const Term<Real>* term, int64_t column, int count,
                           Pack<Real> (&sums)[kVectors]) const {
    const void* ahead = term[kRowsAhead].row;
    if (column == 0 && ahead != nullptr) prefetch_row(ahead, width * int64_t{sizeof(T)});
    const T* row = static_cast<const T*>(term->row) + column;
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      sums[i] = fma(load(row + i * kLanes, count), term->factor, sums[i]);
    }
  }

  template <int kVectors, class Out>
  FUSEGRAD_INLINE void sum_columns(Out* out, int64_t column, int count) const {
    Pack<Real> sums[kVectors];
    for (const Term<Real>* term = first + 1; term < last;) {
      Pack<Real> batch[kVectors];
      for (const Term<Real>* end = term + lesser<int64_t>(kBatch, last - term); term < end;
           ++term) {
        add(term, column, count, batch);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[i] = sums[i] + batch[i];
    }
    // A loss's first term, the positive's, outweighs all the others, which would round to its size.
    if (first < last) add(first, column, count, sums);
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      Stored<Out>::narrow(inverse_count == 1 ? sums[i] : divided(sums[i]))
          .store(out + column + i * kLanes, count);
    }
  }

  [[nodiscard]] Pack<Real> divided(Pack<Real> sums) const {
    for (int i = 0; i < kLanes; ++i)
      sums.lanes[i] = static_cast<Real>(sums.lanes[i] * inverse_count);
    return sums;
  }

  template <class Out>
  void into(Out* out) const {
    int64_t column = 0;
    for (; column + kHeld * kLanes <= width; column += kHeld * kLanes) {
      sum_columns<kHeld>(out, column, kLanes);
    }
    for (; column + 4 * kLanes <= width; column += 4 * kLanes) sum_columns<4>(out, column, kLanes);
    for (; column + 2 * kLanes <= width; column += 2 * kLanes) sum_columns<2>(out, column, kLanes);
    for_each_vector<kLanes>(column, width,
                            [&](int64_t at, int count) { sum_columns<1>(out, at, count); });
  }
};

template <class T>
void sum_chunk(const SumRuns& pass, int64_t index) {
  using Real = Wide<T>;
  struct End {
    int terms;
    int64_t key;
    Destination destination;
  };

  const Chunk<Real> chunk(pass, index, pass.terms.present());
  Term<Real> terms[kMaxChunk + kRowsAhead];
  End ends[kMaxChunk];
  int term_count = 0;
  int end_count = 0;
  int64_t next_key = chunk.key(chunk.begin);
  for (int64_t i = chunk.begin; i < chunk.end; ++i) {
    const int64_t key = next_key;
    next_key = chunk.key(i + 1);
    if (key == kNoKey) continue;
    terms[term_count] = chunk.term(i);
    if (terms[term_count].row != nullptr) ++term_count;
    const Destination destination = chunk.destination(i, key, next_key);
    if (destination.row != nullptr) ends[end_count++] = {term_count, key, destination};
  }
  chunk.label_slots();

  for (int i = 0; i < end_count; ++i) {
    const auto& [last, key, destination] = ends[i];
    // Results lie too far apart for the hardware as well, and a store must first fetch its line.
    if (i + kRowsAhead < end_count) {
      prefetch_row(ends[i + kRowsAhead].destination.row, pass.results.row_bytes);
    }
    const bool is_slot = destination.ending == Ending::kInSlot;
    const bool divides = pass.results.divides_by_count && !is_slot;
    const Summed<T> run{terms + (i == 0 ? 0 : ends[i - 1].terms), terms + last, pass.width,
                        divides ? chunk.inverse_count(key) : 1};
    const DType dtype = is_slot ? DType::kFloat32 : pass.results.dtype;
    if constexpr (std::is_same_v<T, float> || std::is_same_v<T, Float16>) {
      if (dtype == DType::kFloat16) run.into(static_cast<Float16*>(destination.row));
    }
    if constexpr (std::is_same_v<T, float> || std::is_same_v<T, BFloat16>) {
      if (dtype == DType::kBFloat16) run.into(static_cast<BFloat16*>(destination.row));
    }
    if (dtype == DType::kFloat32 || dtype == DType::kFloat64) {
      run.into(static_cast<Real*>(destination.row));
    }
  }
}

// Of `row` with `other`, and with itself.
template <class T, class Other>
FUSEGRAD_INLINE Products<Wide<T>> products_of(const T* row, const Other* other, int64_t width) {
  using Value = Pack<Wide<T>>;
  constexpr int kLanes = Value::kLanes;
  // Short sums are accurate, and each starts without waiting for the last.
  constexpr int64_t kStretch = 8 * kLanes;
  Value dot;
  Value squares;
  for (int64_t begin = 0; begin < width; begin += kStretch) {
    Value stretch_dot;
    Value stretch_squares;
    for_each_vector<kLanes>(begin, lesser(begin + kStretch, width), [&](int64_t at, int count) {
      const Value value = load(row + at, count);
      stretch_dot = fma(value, load(other + at, count), stretch_dot);
      stretch_squares = fma(value, value, stretch_squares);
    });
    dot = dot + stretch_dot;
    squares = squares + stretch_squares;
  }
  return {dot.total(), squares.total()};
}

template <class T>
void run(const SumRuns& pass, int64_t begin, int64_t end) {
  for (int64_t chunk = begin; chunk < end; ++chunk) sum_chunk<T>(pass, chunk);
}

template <class T>
void run(const Dot& pass, int64_t begin, int64_t end) {
  int64_t query = begin / pass.group;
  for (int64_t i = begin; i < end; ++i) {
    if (i == (query + 1) * pass.group) ++query;
    if (pass.ids[i] == kGap) continue;
    const auto ahead = greater<int64_t>(pass.ids[lesser(i + kRowsAhead, pass.ids.count - 1)], 0);
    prefetch_row(pass.table.at<T>(ahead), pass.width * int64_t{sizeof(T)});
    const auto products =
        products_of(pass.row_of<T>(pass.ids[i], query), pass.queries.at<T>(query), pass.width);
    pass.record(i, pass.scaled<T>(i, products));
  }
}

template <class T>
void run(const Unnormalize& pass, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    if (!pass.has_sum(row)) continue;
    const T* values = pass.table.at<T>(pass.id_of(row));
    const auto* sums = static_cast<const Wide<T>*>(pass.sums.data) + row * pass.width;
    T* out = static_cast<T*>(pass.d_table) + row * pass.width;
    auto products = products_of(values, sums, pass.width);
    if (products.squares > kLargest<Wide<T>>) products = shrunk_products(values, sums, pass.width);
    const auto projection = pass.projection(products);
    for_each_vector<Stored<T>::kLanes>(0, pass.width, [&](int64_t at, int count) {
      const auto across = fma(load(values + at, count), -projection.along, load(sums + at, count));
      Stored<T>::narrow(across * projection.scale).store(out + at, count);
    });
  }
}

}  // namespace FUSEGRAD_ISA_NAMESPACE

template <Isa kIsa, class Pass>
void run_range(DType dtype, const Pass& pass, int64_t begin, int64_t end) {
  with_float_type(
      dtype, [&](auto zero) { FUSEGRAD_ISA_NAMESPACE::run<decltype(zero)>(pass, begin, end); });
}

template void run_range<kIsa>(DType, const SumRuns&, int64_t, int64_t);
template void run_range<kIsa>(DType, const Dot&, int64_t, int64_t);
template void run_range<kIsa>(DType, const Unnormalize&, int64_t, int64_t);

}  // namespace fusegrad::embedding::cpu
