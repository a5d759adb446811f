// The cursor for the ends of a rotated row (see row/rotation.h).
#pragma once

#include <cstdint>
#include <type_traits>

#include "row/cuda/cursor.h"

namespace fusegrad::row::gpu {

// It stands at the `index`th column of the tail and of the head, of which either may be absent.
template <class Lane>
struct EdgeCursor {
  using T = typename Lane::Element;
  static constexpr int kElementBytes = sizeof(T);
  using Real = Wide<T>;
  using Value = Pack<Real, kEdgeSides>;
  template <class Operand>
  using StoredIn = Stored<ElementOf<Operand, T>, 1, kEdgeSides>;

  const Norm& norm;
  const Lane& lane;
  int index;

  [[nodiscard]] FUSEGRAD_DEVICE const Parameter& weight() const { return lane.weight; }
  [[nodiscard]] FUSEGRAD_DEVICE const Parameter& bias() const { return lane.bias; }
  [[nodiscard]] FUSEGRAD_DEVICE bool is_live(int side) const {
    return lane.rotated.has(side, index);
  }
  [[nodiscard]] FUSEGRAD_DEVICE int live_columns() const {
    return (is_live(0) ? 1 : 0) + (is_live(1) ? 1 : 0);
  }

  // In a row the head lies a whole width earlier than in a parameter's rotated copy.
  template <class Operand>
  [[nodiscard]] FUSEGRAD_DEVICE ElementOf<Operand, T>* address(const Operand& values, int side,
                                                               bool in_row) const {
    const int back = in_row && side == 1 ? static_cast<int>(norm.width) : 0;
    return static_cast<ElementOf<Operand, T>*>(values.data) +
           (lane.rotated.column(side, index) - Lane::start() - back);
  }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_DEVICE StoredIn<Operand> load(const Operand& values,
                                                       bool in_row = true) const {
    StoredIn<Operand> stored{};
    for (int side = 0; side < kEdgeSides; ++side) {
      if (is_live(side)) stored.load_run(side, address(values, side, in_row));
    }
    return stored;
  }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_DEVICE StoredIn<Operand> load_parameter(const Operand& values) const {
    return load(values, false);
  }

  template <class Element>
  [[nodiscard]] FUSEGRAD_DEVICE Value widen(const Stored<Element, 1, kEdgeSides>& stored) const {
    return stored.widen();
  }

  FUSEGRAD_DEVICE void store(const Rows& rows, const Value& value) const {
    const auto stored = StoredIn<Rows>::narrow(value);
    for (int side = 0; side < kEdgeSides; ++side) {
      if (is_live(side)) stored.store_run(side, address(rows, side, true));
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE Value live(const Value& value) const {
    return Value::generate([&](int side) { return is_live(side) ? value[side] : 0; });
  }
};

// A lane that does not rotate has no edge. Its own cursor then lets kernels name the types.
template <class Lane, class At>
using EdgeOf = std::conditional_t<Lane::kRotates, EdgeCursor<Lane>, At>;

// The whole team waits for the lanes that have the edge. So they are the last, which have the
// fewest packs.
FUSEGRAD_DEVICE int index_in_edge(int turn = 0) {
  return (turn + 1) * cuda::threads_x() - 1 - cuda::thread_x();
}

// Calls `visit(turn, at)` wherever the lane has an edge. The team's lanes times `kTurns` must come
// to a pack's columns.
template <int kTurns, class Lane, class Visit>
FUSEGRAD_DEVICE void for_each_edge([[maybe_unused]] const Norm& norm,
                                   [[maybe_unused]] const Lane& lane,
                                   [[maybe_unused]] Visit visit) {
  if constexpr (Lane::kRotates) {
    FUSEGRAD_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const EdgeCursor<Lane> at{norm, lane, index_in_edge(turn)};
      if (at.is_live(0) || at.is_live(1)) visit(turn, at);
    }
  }
}

}  // namespace fusegrad::row::gpu
