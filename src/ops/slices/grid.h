// The pass as the GPU kernels read it, and how a thread finds the gradients that cover a position.
#pragma once

#include <cstdint>

#include "core/cuda/simt.h"
#include "core/divisor.h"
#include "ops/slices/pass.h"

namespace fusegrad::slices::gpu {

struct Position {
  uint32_t outer;
  uint32_t along;
  uint32_t inner;
};

template <class Byte>
struct Strided {
  Byte* data;
  int64_t strides[3];

  [[nodiscard]] FUSEGRAD_DEVICE Byte* at(const Position& position) const {
    return cuda::advance(data, position.outer * strides[kOuter] + position.along * strides[kAlong] +
                                   position.inner * strides[kInner]);
  }
};

// A Part as the kernels read it. A table of them is padded with ones that lie beyond every
// position, so that no search needs to check its index.
struct Source {
  Strided<const char> grad;
  uint32_t start;
  uint32_t end;
  // The least start of this source and those after it, and the greatest end of it and those before.
  uint32_t lowest = UINT32_MAX;
  uint32_t reach = UINT32_MAX;
  Divisor step;
  // Of the low eight bits, those at multiples of the step.
  uint32_t comb;
};

// As many sources as travel in a kernel's parameters. More are read from global memory.
struct Batch {
  static constexpr int kCapacity = 32;
  Source sources[kCapacity];

  FUSEGRAD_DEVICE const Source& operator[](int index) const { return sources[index]; }
};

// What one launch writes. The aligned kernel counts in units, and the other in elements.
struct Grid {
  Strided<char> result;
  uint32_t count;
  Divisor along;
  Divisor inner;
  // The first jump of a binary search among the sources.
  int jump;
  // For the unaligned kernel: whether the result is contiguous, and if so how many elements come
  // before it in its first unit.
  bool contiguous;
  int head;

  [[nodiscard]] FUSEGRAD_DEVICE Position locate(uint32_t index) const {
    const uint32_t row = inner.into(index);
    const uint32_t outer = along.into(row);
    return {outer, row - outer * along.value, index - row * inner.value};
  }

  // For each position, a source before which none reaches it. The searches run in step, which
  // lets their reads of the table overlap.
  template <class Table, int kCount>
  FUSEGRAD_DEVICE void search(const Table& table, const Position (&positions)[kCount],
                              int (&firsts)[kCount]) const {
    for (int& first : firsts) first = 0;
    FUSEGRAD_NO_UNROLL
    for (int ahead = jump; ahead > 0; ahead /= 2) {
      for (int i = 0; i < kCount; ++i) {
        if (table[firsts[i] + ahead - 1].reach <= positions[i].along) firsts[i] += ahead;
      }
    }
  }
};

// The value at `position` of the next source that covers it, or null. Moves `next` past it.
template <class Table>
FUSEGRAD_DEVICE const char* find(const Table& table, const Position& position, int& next) {
  FUSEGRAD_NO_UNROLL
  while (table[next].lowest <= position.along) {
    const Source& source = table[next++];
    if (position.along < source.start || position.along >= source.end) continue;
    const uint32_t distance = position.along - source.start;
    const uint32_t index = source.step.into(distance);
    if (index * source.step.value == distance) {
      return source.grad.at({position.outer, index, position.inner});
    }
  }
  return nullptr;
}

}  // namespace fusegrad::slices::gpu
