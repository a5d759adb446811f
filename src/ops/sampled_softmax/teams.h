// Passes whose items each go to a team: some lanes of a GPU, or one thread of a CPU.
//
// A pass has `take<T>(item, team)`, which returns whether the ids that it read are in the table. A
// team has `lanes`, of which this is `lane`, and combines their values with `max` and `sum`. Every
// team must take part in those, even one whose item is past the end.
#pragma once

#include <cstdint>

#include "core/cpu.h"
#include "fusegrad/context.h"
#include "ops/embedding/passes.h"

namespace fusegrad::sampled_softmax {

struct OneThread {
  static constexpr bool kIsGpu = false;
  static constexpr int lane = 0;
  static constexpr int lanes = 1;

  static auto max(auto value) { return value; }
  static double sum(double value) { return value; }
};

// Calls `use(column, load(column))` for this lane's columns, with several loads in flight.
template <class Team, class Load, class Use>
FUSEGRAD_INLINE void for_each_column(const Team& team, int64_t width, Load load, Use use) {
  constexpr int kInFlight = Team::kIsGpu ? 4 : 1;
  for (int64_t first = team.lane; first < width; first += kInFlight * team.lanes) {
    decltype(load(first)) loaded[kInFlight];
    for (int i = 0; i < kInFlight; ++i) loaded[i] = load(lesser(first + i * team.lanes, width - 1));
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * team.lanes < width) use(first + i * team.lanes, loaded[i]);
    }
  }
}

template <class Real>
struct Pair {
  Real first;
  Real second;
};

// How `normalize` and `eps` scale a row.
struct Scaling {
  bool normalizes = false;
  double eps = 0;

  // Of `row` with `other`, and with itself. In double, only a double's squares can overflow.
  template <class T, class Team>
  static FUSEGRAD_INLINE embedding::Products<double> products(const T* row, const T* other,
                                                              int64_t width, const Team& team) {
    embedding::Products<double> plain;
    embedding::Products<double> shrunk{.scale = kShrink<double>};
    const auto load = [&](int64_t at) { return Pair<Wide<T>>{widen(row[at]), widen(other[at])}; };
    for_each_column(team, width, load, [&](int64_t /*at*/, Pair<Wide<T>> values) {
      const auto add_to = [&](embedding::Products<double>& sums) {
        const double value = values.first * sums.scale;
        sums.dot += value * values.second;
        sums.squares += value * value;
      };
      add_to(plain);
      if constexpr (sizeof(T) == 8) add_to(shrunk);
    });
    plain = {team.sum(plain.dot), team.sum(plain.squares)};
    if constexpr (sizeof(T) == 8) {
      shrunk = {team.sum(shrunk.dot), team.sum(shrunk.squares), shrunk.scale};
      if (plain.squares > kLargest<double>) return shrunk;
    }
    return plain;
  }

  // The row's dot product once it is scaled, and that scale.
  [[nodiscard]] FUSEGRAD_INLINE embedding::Dot::Scaled<double> scaled(
      embedding::Products<double> products) const {
    if (!normalizes) return {products.dot / products.scale, 1};
    const double norm = greater(square_root(products.squares), eps * products.scale);
    return {products.dot / norm, products.scale / norm};
  }
};

// For items that a team of more than a warp would spend its time combining.
inline int64_t in_a_warp(int64_t elements) {
  return elements <= 2048 ? lesser<int64_t>(elements, 128) : elements / 8;
}

namespace gpu {
template <class Pass>
void run_teams(const Context& context, DType dtype, const Pass& pass, int64_t items, int64_t lanes);
}  // namespace gpu

// An item has about that many `elements`.
template <class Pass>
void run_teams(const Context& context, DType dtype, const Pass& pass, int64_t items,
               int64_t elements) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) {
      return gpu::run_teams(context, dtype, pass, items, elements / 4);
    }
  }
  const auto step = ceil_div<int64_t>(8192, greater<int64_t>(elements, 1));
  for_each_range(context, items, step, [&](int64_t begin, int64_t end) {
    with_float_type(dtype, [&](auto zero) {
      using T = typename Pass::template Element<decltype(zero)>;
      for (int64_t i = begin; i < end; ++i) pass.template take<T>(i, OneThread{});
    });
  });
}

// The bases of passes, by what they are instantiated for.
struct ReadsRows {
  template <class T>
  using Element = T;
};

struct ReadsSums {
  template <class T>
  using Element = Wide<T>;
};

}  // namespace fusegrad::sampled_softmax
