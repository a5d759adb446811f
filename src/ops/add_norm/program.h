// The row programs of add_norm. With `kWide`, the residual stream is float32 beside a 16-bit x.
#pragma once

#include "row/norm.h"

namespace fusegrad::add_norm {

template <bool kWide>
struct Forward : row::ForwardProgram {
  static constexpr bool kOnlyHalves = kWide;

  row::Rows x;
  row::Matrix<kWide> residual;
  row::Rows y;
  row::Matrix<kWide> total;

  template <class Branch, class Stream>
  struct Loaded {
    Branch x;
    Stream residual;
  };

  template <class Visit>
  FUSEGRAD_INLINE void for_each_operand(Visit visit) {
    visit(x, residual, y, total);
  }

  template <class At>
  [[nodiscard]] FUSEGRAD_INLINE auto load(const At& at) const {
    return Loaded<decltype(at.load(x)), decltype(at.load(residual))>{at.load(x), at.load(residual)};
  }

  // Rounding first makes y the norm of the very total that backward will read.
  template <class At, class In>
  [[nodiscard]] FUSEGRAD_INLINE auto prepare(const At& at, const In& in) const {
    return at.rounded(total, at.drop(at.widen(in.x), at.keep(0), 0) + at.widen(in.residual));
  }

  template <class At, class In, class Value>
  FUSEGRAD_INLINE void finish(const At& at, const In& sum, const Value& normed) const {
    at.store(total, sum);
    at.store(y, normed);
  }
};

template <bool kWide>
struct Backward : row::BackwardProgram {
  static constexpr bool kOnlyHalves = kWide;

  row::Matrix<kWide> total;
  row::Rows d_y;
  // These three may be absent.
  row::Matrix<kWide> d_total;
  row::Rows d_x;
  row::Matrix<kWide> d_residual;

  template <class Branch, class Stream, class Keep>
  struct Loaded {
    Stream total;
    Branch d_y;
    Keep keep;
    Stream d_total;
  };

  template <class Visit>
  FUSEGRAD_INLINE void for_each_operand(Visit visit) {
    visit(total, d_y, d_total, d_x, d_residual);
  }

  template <class At>
  [[nodiscard]] FUSEGRAD_INLINE auto load(const At& at) const {
    Loaded<decltype(at.load(d_y)), decltype(at.load(total)), typename At::Keep> in{
        at.load(total), at.load(d_y), at.keep(0), {}};
    if (d_total) in.d_total = at.load(d_total);
    return in;
  }

  template <class At, class In>
  [[nodiscard]] FUSEGRAD_INLINE auto source(const At& at, const In& in) const {
    return at.widen(in.total);
  }

  template <class At, class In>
  [[nodiscard]] FUSEGRAD_INLINE auto upstream(const At& at, const In& in) const {
    return at.widen(in.d_y);
  }

  template <class At, class In, class Value>
  FUSEGRAD_INLINE void finish(const At& at, const In& in, const Value& /*normed*/,
                              const Value& d_source) const {
    const Value d_sum = d_source + at.widen(in.d_total);
    if (d_residual) at.store(d_residual, d_sum);
    if (d_x) at.store(d_x, at.drop(d_sum, in.keep, 0));
  }
};

}  // namespace fusegrad::add_norm
