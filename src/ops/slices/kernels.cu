// The pass on the GPU. A thread owns 16-byte units of the result and fetches what covers them.
//
// Each kernel takes an element type: a float to sum overlapping parts, or plain bits to move
// disjoint ones.
#include <algorithm>
#include <array>
#include <bit>
#include <type_traits>

#include "core/copy.h"
#include "core/cuda/simt.h"
#include "core/workspace.h"
#include "ops/slices/grid.h"

namespace fusegrad::slices::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kUnitBytes = sizeof(Bytes16);

template <class T>
constexpr bool kSums = !std::is_integral_v<T> && !std::is_same_v<T, Bytes16>;
template <class T>
constexpr int kSlots = kUnitBytes / sizeof(T);

// Units that a thread has in flight. Four units' sums would take 90 registers, and leave too few
// threads on a multiprocessor. An unaligned unit takes a load for each element.
template <class T>
constexpr int kAlignedUnits = kSums<T> ? 2 : 4;
constexpr int kUnalignedUnits = 2;

// A unit's elements. Each has a register of its own, so that no load has to wait for another.
template <class T>
struct Slots {
  using Bits = std::conditional_t<sizeof(T) == 2, uint16_t,
                                  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t> values[kSlots<T>];

  [[nodiscard]] FUSEGRAD_DEVICE Bytes16 packed() const {
    if constexpr (sizeof(T) == 2) {
      Bytes16 unit;
      for (int i = 0; i < 4; ++i) unit.words[i] = values[2 * i] | values[2 * i + 1] << 16;
      return unit;
    } else {
      return bit_cast<Bytes16>(*this);
    }
  }
};

template <class T>
struct Sums {
  Wide<T> values[kSlots<T>];

  FUSEGRAD_DEVICE void add(const Bytes16& unit) {
    for (int i = 0; i < kSlots<T>; ++i) {
      if constexpr (sizeof(T) == 2) {
        values[i] += cuda::unpack_half<T>(unit.words[i / 2], i % 2);
      } else {
        values[i] += bit_cast<Sums>(unit).values[i];
      }
    }
  }

  [[nodiscard]] FUSEGRAD_DEVICE Bytes16 packed() const {
    if constexpr (sizeof(T) == 2) {
      Bytes16 unit;
      for (int i = 0; i < 4; ++i) {
        unit.words[i] = cuda::pack_halves<T>(values[2 * i], values[2 * i + 1]);
      }
      return unit;
    } else {
      return bit_cast<Bytes16>(*this);
    }
  }
};

// A thread's units are a block apart.
template <int kUnits>
FUSEGRAD_DEVICE uint32_t unit_index(int unit) {
  return (cuda::block_index() * kUnits + unit) * kThreads + cuda::thread_x();
}

// For when a source covers a unit whole or not at all, and can be read 16 bytes at a time. Each
// round loads one term for every unit, whichever sources those come from.
template <class T, class Table>
FUSEGRAD_KERNEL(kThreads)
aligned_kernel(FUSEGRAD_CONSTANT Grid grid, FUSEGRAD_CONSTANT Table table) {
  constexpr int kUnits = kAlignedUnits<T>;
  cuda::await_earlier_kernels();
  Position positions[kUnits];
  int next[kUnits];
  const char* addresses[kUnits];
  Bytes16 units[kUnits];
  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnits; ++i) {
    positions[i] = grid.locate(lesser(unit_index<kUnits>(i), grid.count - 1));
    // The compiler would otherwise redo the divisions at each use.
    cuda::forget(positions[i].outer);
    cuda::forget(positions[i].along);
    cuda::forget(positions[i].inner);
  }
  grid.search(table, positions, next);
  const auto find_terms = [&] {
    bool any = false;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      addresses[i] = find(table, positions[i], next[i]);
      any |= addresses[i] != nullptr;
    }
    return any;
  };
  const auto load_terms = [&] {
    FUSEGRAD_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      units[i] = {};
      if (addresses[i])
        units[i] = *reinterpret_cast<const Bytes16*>(cuda::advance(addresses[i], 0));
    }
  };

  find_terms();
  if constexpr (kSums<T>) {
    Sums<T> sums[kUnits]{};
    for (bool more = true; more;) {
      load_terms();
      more = find_terms();
      for (int i = 0; i < kUnits; ++i) sums[i].add(units[i]);
    }
    for (int i = 0; i < kUnits; ++i) units[i] = sums[i].packed();
  } else {
    load_terms();
  }
  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnits; ++i) {
    if (unit_index<kUnits>(i) >= grid.count) return;
    *reinterpret_cast<Bytes16*>(grid.result.at(positions[i])) = units[i];
  }
}

// Slots [first, last) of a unit, which lie in one run of the result's fastest axis.
struct Run {
  Position position;
  int first;
  int last;
  // Whether that axis is the sliced one.
  bool sliced;

  [[nodiscard]] FUSEGRAD_DEVICE uint32_t end() const {
    return position.along + (sliced ? last - first : 1);
  }
};

// Loads the slots of `run` that `source` covers, and leaves the others as they are.
template <class T>
FUSEGRAD_DEVICE void load_covered(const Source& source, const Run& run, Slots<T>& slots) {
  const uint32_t along = run.position.along;
  const uint32_t step = source.step.value;
  const uint32_t passed = along - lesser(along, source.start);
  const uint32_t index = source.step.into(passed + step - 1);
  const uint32_t covered = source.start + index * step;
  const uint32_t end = lesser(source.end, run.end());
  if (covered >= end) return;

  const char* address = source.grad.at({run.position.outer, index, run.position.inner});
  const int64_t stride = run.sliced ? source.grad.strides[kAlong] : source.grad.strides[kInner];
  const uint32_t last = run.sliced ? run.first + (end - along) : run.last;
  const uint32_t teeth = (run.sliced ? source.comb : 0xFFU) << (run.first + (covered - along));
  const uint32_t wanted = teeth & ((1U << last) - 1);
  int64_t offset = 0;
  FUSEGRAD_UNROLL
  for (int slot = 0; slot < kSlots<T>; ++slot) {
    if ((wanted >> slot & 1) == 0) continue;
    slots.values[slot] = *reinterpret_cast<const typename Slots<T>::Bits*>(address + offset);
    offset += stride;
  }
}

// Takes any strides, steps and bounds by reading single elements. Its units follow the result's
// row-major order across the ends of rows, so a contiguous result is still stored in whole units.
template <class T, class Table>
FUSEGRAD_KERNEL(kThreads)
unaligned_kernel(FUSEGRAD_CONSTANT Grid grid, FUSEGRAD_CONSTANT Table table) {
  using Bits = typename Slots<T>::Bits;
  cuda::await_earlier_kernels();
  const bool sliced = grid.inner.value == 1;
  const int count = static_cast<int>(grid.count);
  const auto origin_of = [&](int unit) {
    return static_cast<int>(unit_index<kUnalignedUnits>(unit)) * kSlots<T> - grid.head;
  };

  std::conditional_t<kSums<T>, Sums<T>, Slots<T>> units[kUnalignedUnits]{};
  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnalignedUnits; ++i) {
    const int origin = origin_of(i);
    const int filled = lesser(kSlots<T>, count - origin);
    FUSEGRAD_NO_UNROLL
    for (int slot = -lesser(origin, 0); slot < filled;) {
      const Position position = grid.locate(origin + slot);
      const int room =
          sliced ? grid.along.value - position.along : grid.inner.value - position.inner;
      const Run run{position, slot, lesser(slot + room, filled), sliced};
      int first[1];
      grid.search(table, {position}, first);
      FUSEGRAD_NO_UNROLL
      for (int next = first[0]; table[next].lowest < run.end(); ++next) {
        if constexpr (kSums<T>) {
          Slots<T> terms{};
          load_covered(table[next], run, terms);
          units[i].add(terms.packed());
        } else {
          load_covered(table[next], run, units[i]);
        }
      }
      slot = run.last;
    }
  }

  FUSEGRAD_UNROLL
  for (int i = 0; i < kUnalignedUnits; ++i) {
    const int origin = origin_of(i);
    const Bytes16 unit = units[i].packed();
    if (grid.contiguous && origin >= 0 && origin + kSlots<T> <= count) {
      *reinterpret_cast<Bytes16*>(grid.result.data + origin * int64_t{sizeof(T)}) = unit;
      continue;
    }
    const auto elements = bit_cast<std::array<Bits, kSlots<T>>>(unit);
    FUSEGRAD_UNROLL
    for (int slot = 0; slot < kSlots<T>; ++slot) {
      if (origin + slot < 0 || origin + slot >= count) continue;
      *reinterpret_cast<Bits*>(grid.result.at(grid.locate(origin + slot))) = elements[slot];
    }
  }
}

// Unlike a copy from the host, this never waits for the device, and a CUDA graph can hold it.
FUSEGRAD_KERNEL(Batch::kCapacity)
upload_kernel(FUSEGRAD_CONSTANT Batch batch, Source* table) {
  cuda::await_earlier_kernels();
  table[cuda::thread_x()] = batch[cuda::thread_x()];
}

// Restates the pass in units, if the aligned kernel can take it.
bool count_in_units(Pass& pass) {
  const int64_t bytes = size_of(pass.dtype);
  const int64_t slots = kUnitBytes / bytes;
  const Axis fastest = pass.sizes[kInner] > 1 ? kInner : kAlong;
  const auto is_aligned = [&](const char* data, const Axes& strides) {
    const int64_t rows = strides[kOuter] | (fastest == kInner ? strides[kAlong] : 0);
    return strides[fastest] == bytes && (reinterpret_cast<int64_t>(data) | rows) % kUnitBytes == 0;
  };
  const auto fits = [&](const Part& part) {
    return is_aligned(part.data, part.strides) &&
           (fastest == kInner || (part.step == 1 && (part.start | part.count) % slots == 0));
  };
  if (pass.sizes[fastest] % slots != 0 || !is_aligned(pass.result, pass.strides) ||
      !std::all_of(pass.parts.begin(), pass.parts.end(), fits)) {
    return false;
  }
  pass.sizes[fastest] /= slots;
  pass.strides[fastest] = kUnitBytes;
  for (Part& part : pass.parts) {
    part.strides[fastest] = kUnitBytes;
    if (fastest == kInner) continue;
    part.start /= slots;
    part.count /= slots;
  }
  return true;
}

Grid grid_of(const Pass& pass) {
  const int64_t bytes = size_of(pass.dtype);
  int64_t count = 1;
  bool contiguous = true;
  for (const Axis axis : {kInner, kAlong, kOuter}) {
    contiguous &= pass.sizes[axis] == 1 || pass.strides[axis] == count * bytes;
    count *= pass.sizes[axis];
  }
  const int64_t head = reinterpret_cast<int64_t>(pass.result) % kUnitBytes / bytes;
  return {.result = {pass.result, {pass.strides[0], pass.strides[1], pass.strides[2]}},
          .count = static_cast<uint32_t>(count),
          .along = Divisor::of(pass.sizes[kAlong]),
          .inner = Divisor::of(pass.sizes[kInner]),
          .jump = static_cast<int>(std::bit_ceil(pass.parts.size()) / 2),
          .contiguous = contiguous,
          .head = contiguous ? static_cast<int>(head) : 0};
}

Source source_of(const Part& part) {
  uint32_t comb = 0;
  for (int64_t bit = 0; bit < 8; bit += part.step) comb |= 1U << bit;
  return {.grad = {part.data, {part.strides[0], part.strides[1], part.strides[2]}},
          .start = static_cast<uint32_t>(part.start),
          .end = static_cast<uint32_t>(part.end()),
          .step = Divisor::of(part.step),
          .comb = comb};
}

// Cutting can leave the parts' starts out of order. They stay so, to keep the order of the sums.
std::vector<Batch> batches_of(const std::vector<Part>& parts) {
  const size_t padded = std::max(std::bit_ceil(parts.size()), parts.size() + 1);
  std::vector<Batch> batches(ceil_div<size_t>(padded, Batch::kCapacity));
  const auto source = [&](size_t i) -> Source& {
    return batches[i / Batch::kCapacity].sources[i % Batch::kCapacity];
  };
  for (size_t i = 0; i < parts.size(); ++i) {
    source(i) = source_of(parts[i]);
    source(i).reach = std::max(source(i).end, i > 0 ? source(i - 1).reach : 0);
  }
  for (size_t i = parts.size(); i-- > 0;) {
    source(i).lowest = std::min(source(i).start, source(i + 1).lowest);
  }
  return batches;
}

template <class Unit, class Element, class Table>
void launch(const Context& context, const Grid& grid, bool aligned, const Table& table) {
  const cuda::Kernel kernel = aligned ? cuda::handle_of<&aligned_kernel<Unit, Table>>()
                                      : cuda::handle_of<&unaligned_kernel<Element, Table>>();
  const int share = kThreads * (aligned ? kAlignedUnits<Unit> : kUnalignedUnits * kSlots<Element>);
  cuda::launch(context, kernel, {ceil_div<int64_t>(grid.head + grid.count, share), kThreads}, grid,
               table);
}

template <class Table>
void launch(const Context& context, const Pass& pass, bool aligned, const Table& table) {
  with_float_type(pass.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (pass.disjoint) {
      launch<Bytes16, typename Slots<T>::Bits>(context, grid_of(pass), aligned, table);
    } else {
      launch<T, T>(context, grid_of(pass), aligned, table);
    }
  });
}

void run_piece(const Context& context, const Pass& whole, const Box& box) {
  Pass pass{whole.dtype, whole.result + dot(box.origin, whole.strides),
            box.sizes,   whole.strides,
            {},          whole.disjoint};
  for (const Part& part : whole.parts) {
    if (const Part piece = part.within(box); piece.count > 0) pass.parts.push_back(piece);
  }
  const bool aligned = count_in_units(pass);
  const std::vector<Batch> batches = batches_of(pass.parts);
  if (batches.size() == 1) return launch(context, pass, aligned, batches[0]);

  Workspace workspace(context);
  auto* table = static_cast<Source*>(workspace.allocate(batches.size() * sizeof(Batch)));
  for (size_t i = 0; i < batches.size(); ++i) {
    cuda::launch(context, cuda::handle_of<&upload_kernel>(), {1, Batch::kCapacity}, batches[i],
                 table + i * Batch::kCapacity);
  }
  launch<const Source*>(context, pass, aligned, table);
}

}  // namespace

void run(const Context& context, const Pass& pass, int64_t launch_elements) {
  const Tiling tiling(pass.sizes, launch_elements);
  for (int64_t i = 0; i < tiling.count(); ++i) run_piece(context, pass, tiling.box(i));
}

}  // namespace fusegrad::slices::gpu
