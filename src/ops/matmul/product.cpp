#include "ops/matmul/product.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

namespace fusegrad::matmul {
namespace {

// Of the axes that `fits`, takes the one that a GEMM can best use as a side of its matrices.
template <class Fits>
Axis take_side(std::vector<Axis>& axes, Fits fits) {
  const auto merit = [&](const Axis& axis) {
    return std::tuple(fits(axis), axis.a == 1 || axis.b == 1 || axis.c == 1, axis.size);
  };
  const auto best = std::ranges::max_element(axes, {}, merit);
  if (best == axes.end() || !fits(*best)) return {};
  const Axis side = *best;
  axes.erase(best);
  return side;
}

// c^T = b^T * a^T
Contraction transposed(Contraction problem) {
  std::swap(problem.a, problem.b);
  std::swap(problem.conjugates_a, problem.conjugates_b);
  std::swap(problem.m, problem.n);
  for (Axis* axis : {&problem.m, &problem.n, &problem.k}) std::swap(axis->a, axis->b);
  for (Axis& axis : problem.batch) std::swap(axis.a, axis.b);
  for (Axis& axis : problem.reduced) std::swap(axis.a, axis.b);
  return problem;
}

}  // namespace

Product::Product(DType dtype, const Dims& a, const Dims& b, bool b_is_transposed)
    : dtype(dtype),
      a_is_vector_(a.size() == 1),
      b_is_vector_(b.size() == 1),
      b_is_transposed_(b_is_transposed) {
  const size_t rank = std::max({a.size(), b.size(), size_t{2}});
  const auto from_end = [](const Dims& sizes, size_t place) {
    return place <= sizes.size() ? sizes[sizes.size() - place] : 1;
  };
  dimensions.reserve(rank + 1);
  for (size_t place = rank; place > 2; --place) {
    const int64_t of_a = from_end(a, place);
    const int64_t of_b = from_end(b, place);
    dimensions.push_back({of_a != 1 ? of_a : of_b, {of_a != 1, of_b != 1, true}});
  }
  dimensions.push_back({from_end(a, 2), {true, false, true}});
  dimensions.push_back(
      {b_is_vector_ ? 1 : from_end(b, b_is_transposed ? 2 : 1), {false, true, true}});
  dimensions.push_back({a.back(), {true, true, false}});
}

void Product::place(Role role, const void* data, const Dims& strides, bool conjugated) {
  tensors[role] = {data, conjugated};
  auto stride = strides.rbegin();
  const auto next_is = [&](size_t from_end) {
    Dimension& dimension = dimensions[dimensions.size() - from_end];
    dimension.strides[role] = dimension.is_in(role) ? *stride : 0;
    ++stride;
  };
  constexpr size_t kTerms = 1;
  constexpr size_t kColumns = 2;
  constexpr size_t kRows = 3;
  if (role == kOut) {
    if (!b_is_vector_) next_is(kColumns);
    if (!a_is_vector_) next_is(kRows);
  } else if (role % 3 == kA) {
    next_is(kTerms);
    if (!a_is_vector_) next_is(kRows);
  } else if (b_is_vector_) {
    next_is(kTerms);
  } else {
    next_is(b_is_transposed_ ? kTerms : kColumns);
    next_is(b_is_transposed_ ? kColumns : kTerms);
  }
  for (size_t from_end = kRows + 1; stride != strides.rend(); ++from_end) next_is(from_end);
}

OutputView Product::view_of(Role role) const {
  TensorSpec spec{dtype_of(role)};
  Dims strides;
  for (const Dimension& dimension : dimensions) {
    if (!dimension.is_in(role)) continue;
    spec.sizes.push_back(dimension.size);
    strides.push_back(dimension.strides[role]);
  }
  return {const_cast<void*>(tensors[role].data), spec, strides};
}

OptionalOutput Product::drop_repeats(Role result, Role first, Role second, bool keeps_columns,
                                     Staging& staging) {
  const auto repeats = [&](const Dimension& each) {
    return each.size > 1 && each.is_in(result) && each.strides[first] == 0 &&
           each.strides[second] == 0 && !(keeps_columns && &each == &dimensions.end()[-2]);
  };
  if (std::ranges::none_of(dimensions, repeats)) return std::nullopt;
  OutputView whole = view_of(result);
  std::vector<Dimension*> spanned;
  for (Dimension& each : dimensions) {
    if (each.is_in(result)) spanned.push_back(&each);
  }
  std::ranges::sort(spanned, {}, [&](const Dimension* each) { return each->strides[result]; });
  int64_t elements = 1;
  for (Dimension* each : spanned) {
    each->strides[result] = repeats(*each) ? 0 : elements;
    elements *= repeats(*each) ? 1 : each->size;
  }
  tensors[result].data = staging.allocate(elements * size_of(dtype_of(result)));
  return whole;
}

std::vector<Dimension> Product::merged(std::initializer_list<Role> roles) const {
  std::vector<Dimension> result;
  result.reserve(dimensions.size());
  const auto continues = [&](const Dimension& outer, const Dimension& inner) {
    return outer.spans == inner.spans && std::ranges::all_of(roles, [&](Role role) {
             return outer.strides[role] == inner.strides[role] * inner.size;
           });
  };
  for (Dimension dimension : dimensions) {
    if (dimension.size == 1) continue;
    for (auto other = result.begin(); other != result.end();) {
      const bool is_inner = continues(*other, dimension);
      if (!is_inner && !continues(dimension, *other)) {
        ++other;
        continue;
      }
      if (!is_inner) dimension.strides = other->strides;
      dimension.size *= other->size;
      result.erase(other);
      other = result.begin();
    }
    result.push_back(dimension);
  }
  return result;
}

Contraction Product::contraction(Role result, Role first, Role second, bool keeps_columns) const {
  // A gradient is the incoming one times the conjugate of the other operand.
  const auto conjugates = [&](Role role) {
    return is_complex(dtype) && tensors[role].conjugated != (result != kOut && role != kOut);
  };
  Contraction problem{.dtype = dtype,
                      .has_wide_result = tensors[result].is_wide,
                      .a = tensors[first].data,
                      .b = tensors[second].data,
                      .c = const_cast<void*>(tensors[result].data),
                      .conjugates_a = conjugates(first),
                      .conjugates_b = conjugates(second)};
  for (const Dimension& dimension : merged({result, first, second})) {
    const auto& strides = dimension.strides;
    if (dimension.is_in(result) && strides[result] == 0) continue;
    (dimension.is_in(result) ? problem.batch : problem.reduced)
        .push_back({dimension.size, strides[first], strides[second], strides[result]});
  }
  problem.n = take_side(problem.batch, [&](const Axis& axis) {
    return keeps_columns ? axis.c == 1 && dimensions.end()[-2].size > 1 : axis.a == 0;
  });
  problem.m = take_side(problem.batch, [](const Axis& axis) { return axis.b == 0; });
  problem.k = take_side(problem.reduced, [](const Axis& /*axis*/) { return true; });
  std::ranges::sort(problem.batch, std::greater(), &Axis::c);
  std::ranges::sort(problem.reduced, std::greater(),
                    [](const Axis& axis) { return std::abs(axis.a) + std::abs(axis.b); });
  return problem.m.c == 1 && !keeps_columns ? transposed(std::move(problem)) : problem;
}

}  // namespace fusegrad::matmul
