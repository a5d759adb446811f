// Moves elements between any two layouts, for arguments that a kernel cannot use where they lie.
#pragma once

#include <cstdint>

#include "core/compiler.h"
#include "core/cpu.h"
#include "fusegrad/context.h"
#include "fusegrad/tensor.h"

namespace fusegrad {

// The views have one shape and dtype, and do not overlap.
void copy(const Context& context, const OutputView& to, const TensorView& from);

void fill_bytes(const Context& context, void* data, int64_t bytes, uint8_t value);

inline void fill_zero(const Context& context, void* data, int64_t bytes) {
  fill_bytes(context, data, bytes, 0);
}

// A copy in units of `unit_bytes`, with its axes merged and listed innermost first.
struct StridedCopy {
  // Every axis has at least two elements, so no memory holds a tensor with more.
  static constexpr int kMaxAxes = 48;

  struct Axis {
    int64_t size;
    int64_t to_stride;
    int64_t from_stride;
  };

  struct Offsets {
    int64_t to = 0;
    int64_t from = 0;
  };

  void* to;
  const void* from;
  int64_t units;
  int unit_bytes;
  int rank;
  Axis axes[kMaxAxes];

  template <class Index>
  [[nodiscard]] FUSEGRAD_INLINE Offsets locate(Index unit) const {
    Offsets offsets;
    for (int i = 0; i < rank; ++i) {
      const auto size = static_cast<Index>(axes[i].size);
      const auto index = static_cast<int64_t>(i + 1 == rank ? unit : unit % size);
      offsets.to += index * axes[i].to_stride;
      offsets.from += index * axes[i].from_stride;
      if (i + 1 < rank) unit /= size;
    }
    return offsets;
  }

  // Calls `visit(offsets, count)` for each run of units [begin, end) along the innermost axis.
  template <class Visit>
  void for_each_run(int64_t begin, int64_t end, Visit visit) const {
    while (begin < end) {
      const int64_t count = lesser(end - begin, axes[0].size - begin % axes[0].size);
      visit(locate(begin), count);
      begin += count;
    }
  }
};

// Its units are single elements.
StridedCopy plan_copy(const OutputView& to, const TensorView& from);

// Calls `run(begin, end)` for shares of the units, on the context's threads.
template <class Run>
void for_each_share(const Context& context, const StridedCopy& plan, Run run) {
  constexpr int64_t kUnits = 16384;
  for_each_range(context, plan.units, kUnits, run);
}

struct alignas(16) Bytes16 {
  uint32_t words[4];
};

template <class Visit>
auto with_unit_type(int bytes, Visit visit) {
  switch (bytes) {
    case 1: return visit(uint8_t{});
    case 2: return visit(uint16_t{});
    case 4: return visit(uint32_t{});
    case 8: return visit(uint64_t{});
    default: return visit(Bytes16{});
  }
}

namespace cuda {
void copy(const Context& context, const StridedCopy& plan);
}  // namespace cuda

}  // namespace fusegrad
