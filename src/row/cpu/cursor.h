// The CPU's cursor (see row/norm.h): one vector of adjacent columns.
#pragma once

#include <cstdint>

#include "core/simd.h"
#include "row/norm.h"

namespace fusegrad::row::cpu::FUSEGRAD_ISA_NAMESPACE {

template <class T, bool kFull>
struct Cursor {
  using Real = Wide<T>;
  using Value = Pack<Real>;
  using Keep = uint32_t;

  static constexpr int kElementBytes = sizeof(T);

  const Norm& norm;
  int64_t row;
  int64_t column;
  int tail;

  [[nodiscard]] FUSEGRAD_INLINE int count() const { return kFull ? Value::kLanes : tail; }
  [[nodiscard]] FUSEGRAD_INLINE const Parameter& weight() const { return norm.weight; }
  [[nodiscard]] FUSEGRAD_INLINE const Parameter& bias() const { return norm.bias; }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_INLINE auto load(const Operand& rows) const {
    return Stored<typename Operand::template Element<T>>::load(rows.template at<T>(row, column),
                                                               count());
  }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_INLINE auto load_parameter(const Operand& values) const {
    return load(values);
  }

  template <class Element>
  [[nodiscard]] FUSEGRAD_INLINE Value widen(const Stored<Element>& stored) const {
    return stored.widen();
  }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_INLINE auto rounded(const Operand& /*rows*/, Value value) const {
    return Stored<typename Operand::template Element<T>>::narrow(value);
  }

  template <class Operand>
  FUSEGRAD_INLINE void store(const Operand& rows, Value value) const {
    store(rows, rounded(rows, value));
  }

  template <class Operand, class Element>
  FUSEGRAD_INLINE void store(const Operand& rows, const Stored<Element>& stored) const {
    stored.store(rows.template at<T>(row, column), count());
  }

  // The engine has drawn the mask before a forward program runs.
  [[nodiscard]] FUSEGRAD_INLINE uint32_t keep(int part) const {
    const Dropout& dropout = norm.dropout;
    if (dropout.mask == nullptr) return 0;
    const int64_t bit = part * norm.columns() + column;
    const uint8_t* bytes = dropout.mask + row * dropout.row_bytes + (bit >> 3);
    const int shift = static_cast<int>(bit & 7);
    uint32_t bits = bytes[0];
    if (shift + count() > 8) bits |= uint32_t{bytes[1]} << 8;
    if (Value::kLanes > 8 && shift + count() > 16) bits |= uint32_t{bytes[2]} << 16;
    return bits >> shift;
  }

  [[nodiscard]] FUSEGRAD_INLINE Value drop(Value value, uint32_t keep, int /*part*/) const {
    const Dropout& dropout = norm.dropout;
    return dropout.mask == nullptr ? value : (value * dropout.scale.as<Real>()).where(keep);
  }

  [[nodiscard]] FUSEGRAD_INLINE Value drop(const Stored<T>& stored, uint32_t keep, int part) const {
    return drop(stored.widen(), keep, part);
  }

  [[nodiscard]] FUSEGRAD_INLINE Value sigmoid(Value value) const {
    return Value(1) / (exp(Value(0) - value) + 1);
  }

  // Zeroes the lanes past the end of the row, so that they stay out of sums.
  [[nodiscard]] FUSEGRAD_INLINE Value live(Value value) const {
    return kFull ? value : value.where((1U << tail) - 1);
  }
};

// Columns [begin, end) of one row.
struct Span {
  int64_t row;
  int64_t begin;
  int64_t end;
};

template <class T, class Visit>
FUSEGRAD_INLINE void for_each_vector(const Norm& norm, Span span, Visit visit) {
  constexpr int kLanes = Pack<Wide<T>>::kLanes;
  int64_t column = span.begin;
  for (; column + kLanes <= span.end; column += kLanes) {
    visit(Cursor<T, true>{norm, span.row, column, 0});
  }
  if (column < span.end) {
    visit(Cursor<T, false>{norm, span.row, column, static_cast<int>(span.end - column)});
  }
}

}  // namespace fusegrad::row::cpu::FUSEGRAD_ISA_NAMESPACE
