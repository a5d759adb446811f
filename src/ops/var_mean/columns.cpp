// var_mean's column passes on the CPU, as plain loops that the compiler vectorises.
#include "ops/var_mean/columns.h"

#include <algorithm>
#include <array>

#include "core/cpu.h"

namespace fusegrad::var_mean::cpu {
namespace {

constexpr int64_t kTaskElements = 32768;
constexpr int64_t kTaskColumns = 256;
// Rows whose mean and then spread are taken while they are in cache.
constexpr int64_t kChunkRows = 32;

template <class T, class Real>
row::Sums<Real> sums_down(const T* column, int64_t rows, int64_t stride, row::Frame<Real> frame) {
  row::Sums<Real> sums;
  for (int64_t i = 0; i < rows; ++i) {
    const Real distance = frame.distance(widen(column[i * stride]));
    sums.distances += distance;
    sums.squares += distance * distance;
  }
  return sums;
}

template <class T>
void reduce_block(const DownColumns& pass, const T* block, int64_t rows, int64_t columns,
                  int64_t first_index) {
  using Real = Wide<T>;
  const int64_t stride = pass.shape.columns();
  std::array<Moments<double>, kTaskColumns> moments;
  std::array<Real, kTaskColumns> pivots;
  std::array<Real, kTaskColumns> distances;
  std::array<Real, kTaskColumns> squares;
  for (int64_t first = 0; first < rows; first += kChunkRows) {
    const int64_t count = std::min(kChunkRows, rows - first);
    const Real inverse_count = 1 / static_cast<Real>(count);
    const auto for_each_value = [&](auto visit) {
      for (int64_t row = first; row < first + count; ++row) {
        for (int64_t i = 0; i < columns; ++i) visit(i, widen(block[row * stride + i]));
      }
    };
    for (auto* sums : {&pivots, &distances, &squares}) std::fill_n(sums->begin(), columns, 0);
    for_each_value([&](int64_t i, Real value) { pivots[i] += value; });
    for (int64_t i = 0; i < columns; ++i) pivots[i] *= inverse_count;
    for_each_value([&](int64_t i, Real value) {
      distances[i] += value - pivots[i];
      squares[i] += (value - pivots[i]) * (value - pivots[i]);
    });
    for (int64_t i = 0; i < columns; ++i) {
      const auto sums_in = [&](row::Frame<Real> frame, row::Frame<Real> /*step*/) {
        if (frame.pivot == pivots[i] && frame.scale == 1)
          return row::Sums<Real>{distances[i], squares[i]};
        return sums_down(block + (first * stride + i), count, stride, frame);
      };
      moments[i].merge(Moments<Real>::around(pivots[i], count, inverse_count, true, sums_in)
                           .template as<double>());
    }
  }
  for (int64_t i = 0; i < columns; ++i) pass.sink.record<T>(first_index + i, moments[i]);
}

template <class T>
void differentiate(const Gradient pass, int64_t begin, int64_t end) {
  const Shape& shape = pass.shape;
  const auto* input = static_cast<const T*>(pass.input);
  auto* d_input = static_cast<T*>(pass.d_input);
  // Along a run, the result is either fixed or the next at each step.
  const int64_t run = shape.inner > 1 ? shape.inner : shape.kept;
  while (begin < end) {
    const int64_t result = begin / (shape.strided * shape.columns()) * shape.kept +
                           begin % shape.columns() / shape.inner;
    const int64_t count = std::min(end - begin, run - begin % run);
    if (shape.inner > 1) {
      for (int64_t i = begin; i < begin + count; ++i) d_input[i] = pass.of(input[i], result);
    } else {
      for (int64_t i = 0; i < count; ++i)
        d_input[begin + i] = pass.of(input[begin + i], result + i);
    }
    begin += count;
  }
}

}  // namespace

int64_t slice_rows(const Shape& shape) {
  constexpr int64_t kWantedTasks = 64;
  const int64_t unsliced_tasks = shape.outer * ceil_div(shape.columns(), kTaskColumns);
  return std::max(ceil_div(shape.strided, ceil_div(kWantedTasks, unsliced_tasks)),
                  kTaskElements / std::min(shape.columns(), kTaskColumns));
}

void run(const Context& context, DType dtype, const DownColumns& pass) {
  const Shape& shape = pass.shape;
  const int64_t bands = ceil_div(shape.columns(), kTaskColumns);
  for_each_task(context, shape.outer * pass.slices * bands, [&](int64_t task) {
    const int64_t slice = task / bands;
    const int64_t row = slice % pass.slices * pass.slice_rows;
    const int64_t column = task % bands * kTaskColumns;
    const int64_t offset = (slice / pass.slices * shape.strided + row) * shape.columns() + column;
    with_float_type(dtype, [&](auto zero) {
      reduce_block(pass, static_cast<const decltype(zero)*>(pass.input) + offset,
                   std::min(pass.slice_rows, shape.strided - row),
                   std::min(kTaskColumns, shape.columns() - column),
                   slice * shape.columns() + column);
    });
  });
}

void run(const Context& context, DType dtype, const Merge& pass) {
  for_each_range(context, pass.shape.results(), kTaskColumns, [&](int64_t begin, int64_t end) {
    with_float_type(dtype, [&](auto zero) {
      using T = decltype(zero);
      for (int64_t i = begin; i < end; ++i) {
        pass.sink.record<T>(i, pass.of<Wide<T>, double>(i, 0, 1));
      }
    });
  });
}

void run(const Context& context, DType dtype, const Gradient& pass) {
  for_each_range(context, pass.shape.numel(), kTaskElements, [&](int64_t begin, int64_t end) {
    with_float_type(dtype, [&](auto zero) { differentiate<decltype(zero)>(pass, begin, end); });
  });
}

}  // namespace fusegrad::var_mean::cpu
