// The GPU's cursor (see row/norm.h), and a thread's place in its row.
//
// Lanes take turns along a tile, `kAccess` columns each, so every access of a warp is one run of
// memory. A pack is as many of a lane's consecutive turns as make eight columns.
#pragma once

#include <cstdint>

#include "core/cuda/simt.h"
#include "core/philox.h"
#include "row/cuda/pack.h"
#include "row/cuda/tile.h"
#include "row/norm.h"
#include "row/plan.h"

namespace fusegrad::row::gpu {

// The 64-bit arithmetic of a row, done once so that each access only adds a small offset.
template <class T, int kAccess>
struct Lane {
  int64_t row;
  // Of its first access.
  int64_t column;
  // From there to the end of the tile; not positive for a lane with nothing to do.
  int room;
  int step;
  uint8_t* mask_row;
  Parameter weight;
  Parameter bias;
  uint64_t seed;

  FUSEGRAD_DEVICE Lane(const Norm& norm, const Tile& tile, int64_t row, uint64_t seed = 0)
      : row(row),
        column(tile.first_column + cuda::thread_x() * kAccess),
        room(row < norm.rows ? tile.width - cuda::thread_x() * kAccess : 0),
        step(cuda::threads_x() * kAccess),
        mask_row(cuda::advance(norm.dropout.mask, row * norm.dropout.row_bytes)),
        weight{cuda::advance(norm.weight.data, column * norm.weight.element_bytes),
               norm.weight.element_bytes},
        bias{cuda::advance(norm.bias.data, column * norm.bias.element_bytes),
             norm.bias.element_bytes},
        seed(seed) {}

  // A copy of the program whose operands start at this lane's first access.
  template <class Program>
  [[nodiscard]] FUSEGRAD_DEVICE Program seek(Program program) const {
    program.for_each_operand([&](auto&... operands) { (move(operands), ...); });
    return program;
  }

  [[nodiscard]] FUSEGRAD_DEVICE int offset_of(int pack) const {
    return pack * (kPackSize / kAccess) * step;
  }

 private:
  template <class Operand>
  FUSEGRAD_INLINE void move(Operand& rows) const {
    constexpr int64_t kBytes = sizeof(typename Operand::template Element<T>);
    rows.data = cuda::advance(rows.data, (row * rows.stride + column) * kBytes);
  }
};

// It serves a program that `Lane::seek` has moved, at a pack whose first run is in the tile.
template <class T, int kAccess, bool kDraws>
struct Cursor {
  static constexpr int kElementBytes = sizeof(T);
  static constexpr int kRuns = kPackSize / kAccess;
  using Real = Wide<T>;
  using Value = Pack<Real>;
  template <class Operand>
  using StoredIn = Stored<typename Operand::template Element<T>, kAccess>;

  // Each run's whole mask byte: picking out its bits would wait for the load.
  struct Keep {
    uint32_t bytes[kRuns];
  };

  const Norm& norm;
  const Lane<T, kAccess>& lane;
  int offset;

  [[nodiscard]] FUSEGRAD_DEVICE const Parameter& weight() const { return lane.weight; }
  [[nodiscard]] FUSEGRAD_DEVICE const Parameter& bias() const { return lane.bias; }
  [[nodiscard]] FUSEGRAD_DEVICE int offset_of(int run) const { return offset + run * lane.step; }
  [[nodiscard]] FUSEGRAD_DEVICE bool is_live(int run) const {
    return run == 0 || offset_of(run) < lane.room;
  }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_DEVICE auto* address(const Operand& rows, int run) const {
    return static_cast<typename Operand::template Element<T>*>(rows.data) +
           static_cast<uint32_t>(offset_of(run));
  }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_DEVICE StoredIn<Operand> load(const Operand& rows) const {
    StoredIn<Operand> stored{};
    for (int run = 0; run < kRuns; ++run) {
      if (is_live(run)) stored.load_run(run, address(rows, run));
    }
    return stored;
  }

  template <class Element>
  [[nodiscard]] FUSEGRAD_DEVICE Value widen(const Stored<Element, kAccess>& stored) const {
    return stored.widen();
  }

  template <class Operand>
  [[nodiscard]] FUSEGRAD_DEVICE StoredIn<Operand> rounded(const Operand& /*rows*/,
                                                          const Value& value) const {
    return StoredIn<Operand>::narrow(value);
  }

  template <class Operand>
  FUSEGRAD_DEVICE void store(const Operand& rows, const Value& value) const {
    store(rows, rounded(rows, value));
  }

  template <class Operand, class Element>
  FUSEGRAD_DEVICE void store(const Operand& rows, const Stored<Element, kAccess>& stored) const {
    for (int run = 0; run < kRuns; ++run) {
      if (is_live(run)) stored.store_run(run, address(rows, run));
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE int64_t first_bit(int part) const {
    return part * norm.columns() + lane.column;
  }

  // Counted from the byte of the lane's first bit. A run never straddles two bytes.
  [[nodiscard]] FUSEGRAD_DEVICE uint32_t bit_of(int part, int run) const {
    return (kAccess == 8 ? 0 : static_cast<int>(first_bit(part) & 7)) + offset_of(run);
  }

  [[nodiscard]] FUSEGRAD_DEVICE Keep keep(int part) const {
    Keep keep{};
    if (norm.dropout.mask == nullptr) return keep;
    const int64_t first_byte = first_bit(part) >> 3;
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t byte = bit_of(part, run) >> 3;
      if constexpr (kDraws && kAccess == 8) {
        keep.bytes[run] =
            draw_mask_byte(lane.seed, lane.row, first_byte + byte, norm.dropout.threshold);
        (lane.mask_row + first_byte)[byte] = keep.bytes[run];
      } else if (is_live(run)) {
        keep.bytes[run] = (lane.mask_row + first_byte)[byte];
      }
    }
    return keep;
  }

  [[nodiscard]] FUSEGRAD_DEVICE Value drop(Value value, const Keep& keep, int part) const {
    if (norm.dropout.mask == nullptr) return value;
    const auto scale = norm.dropout.scale.template as<Real>();
    for (int i = 0; i < kPackSize; ++i) {
      const int run = i / kAccess;
      const uint32_t bits = keep.bytes[run] >> (kAccess == 8 ? 0 : bit_of(part, run) & 7);
      value.values[i] = (bits & 1U << i % kAccess) != 0 ? value[i] * scale : 0;
    }
    return value;
  }

  [[nodiscard]] FUSEGRAD_DEVICE Value sigmoid(Value value) const {
    for (Real& each : value.values) {
      if constexpr (sizeof(T) == 2) {
        each = cuda::reciprocal(1 + cuda::quick_exp(-each));
      } else {
        each = cuda::reciprocal(1 + std::exp(-each));
      }
    }
    return value;
  }

  // Zeroes the columns past the end of the tile, so that they stay out of sums.
  [[nodiscard]] FUSEGRAD_DEVICE Value live(Value value) const {
    for (int i = 0; i < kPackSize; ++i) value.values[i] = is_live(i / kAccess) ? value[i] : 0;
    return value;
  }
};

// Calls `visit(i, at)` for the lane's packs `first + i` that reach into the tile.
template <int kPacks, bool kDraws, class T, int kAccess, class Visit>
FUSEGRAD_DEVICE void for_each_pack(const Norm& norm, const Lane<T, kAccess>& lane, Visit visit,
                                   int first = 0) {
  FUSEGRAD_UNROLL
  for (int i = 0; i < kPacks; ++i) {
    const int offset = lane.offset_of(first + i);
    if (offset < lane.room) visit(i, Cursor<T, kAccess, kDraws>{norm, lane, offset});
  }
}

// Turns a program's loads into requests to the L2 cache, which hold no register while they wait.
template <class T, int kAccess>
struct Prefetcher {
  using At = Cursor<T, kAccess, false>;
  using Keep = typename At::Keep;

  At at;
  int64_t rows_ahead;

  template <class Operand>
  [[nodiscard]] FUSEGRAD_DEVICE auto load(const Operand& rows) const {
    for (int run = 0; run < At::kRuns; ++run) {
      if (at.is_live(run)) cuda::prefetch_to_l2(at.address(rows, run) + rows_ahead * rows.stride);
    }
    return decltype(at.load(rows)){};
  }

  [[nodiscard]] FUSEGRAD_DEVICE Keep keep(int part) const {
    const Dropout& dropout = at.norm.dropout;
    if (dropout.mask != nullptr) {
      cuda::prefetch_to_l2(at.lane.mask_row + rows_ahead * dropout.row_bytes +
                           ((at.first_bit(part) + at.offset) >> 3));
    }
    return {};
  }
};

template <int kPacks, class Program, class T, int kAccess>
FUSEGRAD_DEVICE void prefetch(const Program& moved, const Norm& norm, const Lane<T, kAccess>& lane,
                              int64_t rows_ahead) {
  if (rows_ahead == 0 || lane.row + rows_ahead >= norm.rows) return;
  for_each_pack<kPacks, false>(norm, lane, [&](int /*pack*/, const auto& at) {
    static_cast<void>(moved.load(Prefetcher<T, kAccess>{at, rows_ahead}));
  });
}

// Draws one byte of a row with `columns` columns, with zeros past the last.
FUSEGRAD_DEVICE uint8_t draw_live_byte(const Dropout& dropout, uint64_t seed, int64_t columns,
                                       int64_t row, int64_t byte) {
  const uint32_t live = (1U << lesser<int64_t>(columns - 8 * byte, 8)) - 1;
  return draw_mask_byte(seed, row, byte, dropout.threshold) & live;
}

}  // namespace fusegrad::row::gpu
