// The radix sort on the GPU. For each digit it counts every tile's bins, scans the counts, and
// moves each tile's entries to their places.
//
// A general-purpose device sort would need a pass of its own to check and pack the ids, and more
// passes for its narrower digits.
#include "core/alignment.h"
#include "core/choices.h"
#include "core/copy.h"
#include "ops/embedding/load_ids.h"
#include "ops/embedding/passes.h"

namespace fusegrad::embedding::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
// The entries that a thread takes: this many, or more if that saves a wave of blocks.
constexpr int kFewestItems = Sort::kGpuTile / kThreads;
constexpr int kMostItems = 10;
constexpr int kMovingBlocks = 2;

// A thread takes this many adjacent bins. Their counts in one tile are the quarters of a word.
constexpr int kOwnBins = 4;
constexpr int kWarpsWithBins = (1 << Sort::kMaxDigitBits) / kOwnBins / kWarpSize;
static_assert(kWarpsWithBins <= kWarps);

FUSEGRAD_DEVICE int quarter_of(uint64_t word, int i) {
  return static_cast<uint16_t>(word >> 16 * i);
}

FUSEGRAD_DEVICE bool has_bins(const Sort& sort) {
  return cuda::thread_x() * kOwnBins < sort.bins();
}

FUSEGRAD_DEVICE bool has_last_bins(const Sort& sort) {
  return (cuda::thread_x() + 1) * kOwnBins == sort.bins();
}

constexpr int64_t kClearedPerBlock = int64_t{kThreads} * 8 * sizeof(Bytes16);
// Up to this many tiles, each adds up the others' counts, which have 16 bits.
// More have them scanned by a launch of its own.
constexpr int kMostUnscanned = 64;

struct Step {
  int digit;
  int64_t tiles;
  bool scanned;
};

// The blocks after the tiles' zero the sort's `cleared` bytes.
FUSEGRAD_DEVICE void clear_share(const Sort& sort, int64_t block) {
  auto* bytes = static_cast<unsigned char*>(sort.cleared);
  const auto head = lesser<int64_t>(-address_of(bytes) % 16, sort.cleared_bytes);
  const int64_t body = (sort.cleared_bytes - head) / 16 * 16;
  const int64_t end = lesser((block + 1) * kClearedPerBlock, body);
  for (int64_t i = block * kClearedPerBlock + cuda::thread_x() * 16; i < end; i += kThreads * 16) {
    *reinterpret_cast<Bytes16*>(bytes + head + i) = {};
  }
  if (block == 0 && cuda::thread_x() < sort.cleared_bytes - body) {
    bytes[cuda::thread_x() < head ? cuda::thread_x() : body + cuda::thread_x()] = 0;
  }
}

// A warp's entries are adjacent, and in the order of its items and then its lanes.
template <int kItems>
FUSEGRAD_DEVICE int place_in_tile(int item) {
  return (cuda::thread_x() / kWarpSize * kItems + item) * kWarpSize + cuda::thread_x() % kWarpSize;
}

// Gaps, and entries past the end, are negative.
template <int kItems>
FUSEGRAD_DEVICE void load_tile(const Sort& sort, int digit, int64_t (&entries)[kItems],
                               bool needs_only_keys = false) {
  const int64_t first = int64_t{cuda::block_index()} * kItems * kThreads + place_in_tile<kItems>(0);
  const auto left = static_cast<int>(
      greater<int64_t>(lesser<int64_t>(sort.count_before(digit) - first, kItems * kThreads), 0));
  const auto exists = [left](int item) { return item * kWarpSize < left; };
  const auto load_from = [&](const auto* data, int64_t otherwise) {
    FUSEGRAD_UNROLL
    for (int i = 0; i < kItems; ++i)
      entries[i] = exists(i) ? data[first + i * kWarpSize] : otherwise;
  };
  if (digit > 0) return load_from(sort.output_of(digit - 1), -1);
  with_array(sort.ids, [&](const auto* data) { load_from(data, 0); });
  const bool has_labels = sort.labels != nullptr && !needs_only_keys;
  uint32_t labels[kItems];
  for (int i = 0; i < kItems; ++i) {
    labels[i] = has_labels && exists(i) ? sort.labels[first + i * kWarpSize] : 0;
  }
  bool are_in_table = true;
  FUSEGRAD_UNROLL
  for (const int64_t id : entries) are_in_table &= sort.ids.allows(id);
  if (!are_in_table) check_ids(sort.ids, entries, kGap);
  for (int i = 0; i < kItems; ++i) {
    const int64_t below = needs_only_keys ? 0 : has_labels ? labels[i] : first + i * kWarpSize;
    entries[i] = exists(i) ? entries[i] << sort.key_shift | below : -1;
  }
}

// For a thread that has bins, the sum of the values of those before it. `of_warps` must not be in
// use.
template <class T>
FUSEGRAD_DEVICE T scan_bins(const Sort& sort, T value, T* of_warps) {
  const int lane = cuda::thread_x() % kWarpSize;
  const int warp = cuda::thread_x() / kWarpSize;
  const bool takes_part = warp * kWarpSize * kOwnBins < sort.bins();
  T sum = value;
  if (takes_part) {
    FUSEGRAD_UNROLL
    for (int step = 1; step < kWarpSize; step *= 2) {
      const T earlier = cuda::shuffle_from(sum, lane - step);
      if (lane >= step) sum += earlier;
    }
    if (lane == kWarpSize - 1) of_warps[warp] = sum;
  }
  cuda::sync_block();
  if (!takes_part) return 0;
  FUSEGRAD_UNROLL
  for (int earlier = 0; earlier + 1 < kWarpsWithBins; ++earlier) {
    if (earlier < warp) sum += of_warps[earlier];
  }
  return sum - value;
}

// Those of the `candidates` lanes whose bin is this lane's.
template <int kBits>
FUSEGRAD_DEVICE uint32_t peers_among(uint32_t candidates, int bin) {
  FUSEGRAD_UNROLL
  for (int bit = 0; bit < kBits; ++bit) {
    uint32_t alike = 0;
#ifdef __CUDA_ARCH__
    // Written out, the tests of seven bits become one instruction.
    asm volatile(
        "{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0;"
        " vote.sync.ballot.b32 %0, p, -1; @!p not.b32 %0, %0; }"
        : "=r"(alike)
        : "r"(bin), "r"(1 << bit));
#else
    const bool is_set = (bin >> bit & 1) != 0;
    alike = cuda::ballot(is_set) ^ (is_set ? 0U : ~0U);
#endif
    candidates &= alike;
  }
  return candidates;
}

// Sorts one tile by one digit in shared memory.
template <int kItems>
class TileSorter {
 public:
  static int shared_bytes(const Sort& sort) {
    return int{sizeof(Fixed)} + sort.bins() * (8 + 2 * kWarps);
  }

  FUSEGRAD_DEVICE explicit TileSorter(const Sort& sort)
      : fixed(*reinterpret_cast<Fixed*>(cuda::shared_memory())),
        offsets(reinterpret_cast<int64_t*>(&fixed + 1)),
        sort_(sort),
        counts_(reinterpret_cast<uint16_t*>(offsets + sort.bins())) {}

  // Leaves the sorted tile, without its negative entries, in `fixed` after a barrier. Before that,
  // it calls `note(bin, start)` for this thread's bins, with where each begins in the tile.
  template <class Note>
  FUSEGRAD_DEVICE void sort(const int64_t (&entries)[kItems], int digit, Note note) {
    uint16_t* warp_counts = counts_ + cuda::thread_x() / kWarpSize * sort_.bins();
    FUSEGRAD_NO_UNROLL
    for (int bin = cuda::thread_x() % kWarpSize * kOwnBins; bin < sort_.bins();
         bin += kWarpSize * kOwnBins) {
      *reinterpret_cast<uint64_t*>(warp_counts + bin) = 0;
    }
    uint32_t ranks[kItems];
    if (sort_.digit_bits <= 8) {
      rank_in_warp<8>(entries, digit, warp_counts, ranks);
    } else {
      rank_in_warp<Sort::kMaxDigitBits>(entries, digit, warp_counts, ranks);
    }
    cuda::sync_block();
    turn_counts_into_starts(note);
    cuda::sync_block();
    for (int i = 0; i < kItems; ++i) {
      const uint32_t place = warp_counts[ranks[i] >> 16] + (ranks[i] & 0xFFFFU);
      if (entries[i] >= 0) fixed.entries[place] = entries[i];
    }
    cuda::sync_block();
  }

  [[nodiscard]] FUSEGRAD_DEVICE int64_t entry_at(int place) const {
    return place < fixed.count ? fixed.entries[place] : -1;
  }

  struct alignas(16) Fixed {
    int64_t entries[kItems * kThreads];
    int64_t totals_of_warps[kWarpsWithBins];
    int counts_of_warps[kWarpsWithBins];
    int count;
  };

  Fixed& fixed;
  // For the caller: a value for each bin.
  int64_t* offsets;

 private:
  // Each rank has the entry's bin, above how many of the warp's entries come before it there.
  template <int kBits>
  FUSEGRAD_DEVICE void rank_in_warp(const int64_t (&entries)[kItems], int digit,
                                    uint16_t* warp_counts, uint32_t (&ranks)[kItems]) const {
    const int lane = cuda::thread_x() % kWarpSize;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kItems; ++i) {
      const int bin = sort_.bin_of(entries[i], digit);
      cuda::sync_warp();
      const uint32_t earlier = warp_counts[bin];
      const uint32_t peers = peers_among<kBits>(cuda::ballot(entries[i] >= 0), bin);
      const uint32_t rank = earlier + cuda::count_bits(peers & ((1U << lane) - 1));
      cuda::sync_warp();
      if (peers >> lane == 1) warp_counts[bin] = static_cast<uint16_t>(rank + 1);
      ranks[i] = bin * 65536U + rank;
    }
  }

  template <class Note>
  FUSEGRAD_DEVICE void turn_counts_into_starts(Note note) {
    // Times this, each quarter of a word is the sum of those up to it.
    constexpr uint64_t kOnes = 0x0001000100010001;
    const int words = sort_.bins() / kOwnBins;
    uint64_t* mine = reinterpret_cast<uint64_t*>(counts_) + cuda::thread_x();
    uint64_t totals = 0;
    if (has_bins(sort_)) {
      FUSEGRAD_UNROLL_BY(8)
      for (int warp = 0; warp < kWarps; ++warp) totals += mine[warp * words];
    }
    const uint64_t ends = totals * kOnes;
    const int before = scan_bins(sort_, quarter_of(ends, 3), fixed.counts_of_warps);
    if (!has_bins(sort_)) return;
    if (has_last_bins(sort_)) fixed.count = before + quarter_of(ends, 3);
    uint64_t starts = before * kOnes + ends - totals;
    for (int i = 0; i < kOwnBins; ++i) note(cuda::thread_x() * kOwnBins + i, quarter_of(starts, i));
    FUSEGRAD_UNROLL_BY(8)
    for (int warp = 0; warp < kWarps; ++warp) {
      const uint64_t counts = mine[warp * words];
      mine[warp * words] = starts;
      starts += counts;
    }
  }

  const Sort& sort_;
  // [warps, bins]
  uint16_t* counts_;
};

FUSEGRAD_KERNEL_FOR(kThreads, 2)
one_tile_kernel(FUSEGRAD_CONSTANT Sort sort) {
  constexpr int kItems = kFewestItems;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  if (cuda::block_index() > 0) return clear_share(sort, cuda::block_index() - 1);
  int64_t entries[kItems];
  load_tile(sort, 0, entries);
  TileSorter<kItems> sorter(sort);
  for (int digit = 0; digit < sort.digits; ++digit) {
    sorter.sort(entries, digit, [](int /*bin*/, int /*start*/) {});
    for (int i = 0; i < kItems; ++i) entries[i] = sorter.entry_at(place_in_tile<kItems>(i));
  }
  for (int i = 0; i < kItems; ++i) {
    if (entries[i] >= 0) sort.sorted[place_in_tile<kItems>(i)] = entries[i];
  }
  if (sort.kept != nullptr && cuda::thread_x() == 0) *sort.kept = sorter.fixed.count;
}

template <int kItems>
FUSEGRAD_KERNEL_FOR(kThreads, kItems == kFewestItems ? 3 : 2)
count_kernel(FUSEGRAD_CONSTANT Sort sort, Step step) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  if (cuda::block_index() >= step.tiles) return clear_share(sort, cuda::block_index() - step.tiles);
  int64_t entries[kItems];
  load_tile(sort, step.digit, entries, true);
  auto* counts = reinterpret_cast<uint32_t*>(cuda::shared_memory());
  for (int bin = cuda::thread_x(); bin < sort.bins(); bin += kThreads) counts[bin] = 0;
  cuda::sync_block();
  FUSEGRAD_UNROLL
  for (const int64_t entry : entries) {
    if (entry >= 0) cuda::increment(&counts[sort.bin_of(entry, step.digit)]);
  }
  cuda::sync_block();
  const int64_t first = int64_t{cuda::block_index()} * sort.bins();
  for (int bin = cuda::thread_x(); bin < sort.bins(); bin += kThreads) {
    if (step.scanned) {
      sort.counts[first + bin] = counts[bin];
    } else {
      reinterpret_cast<uint16_t*>(sort.counts)[first + bin] = static_cast<uint16_t>(counts[bin]);
    }
  }
}

// Replaces each count by the sum of those of earlier tiles, and writes the totals. Along x a
// block takes adjacent bins; along y, each thread takes a stretch of tiles.
FUSEGRAD_KERNEL_FOR(kThreads, 2)
scan_kernel(FUSEGRAD_CONSTANT Sort sort, Step step) {
  constexpr int kInFlight = 4;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int lanes = cuda::threads_x();
  int64_t* column = sort.counts + cuda::block_index() * lanes + cuda::thread_x();
  const auto stretch = ceil_div<int64_t>(step.tiles, cuda::threads_y());
  const int64_t begin = cuda::thread_y() * stretch;
  const int64_t end = lesser(begin + stretch, step.tiles);
  const auto for_each_count = [&](auto visit) {
    for (int64_t first = begin; first < end; first += kInFlight) {
      int64_t counts[kInFlight];
      for (int i = 0; i < kInFlight; ++i) {
        counts[i] = first + i < end ? column[(first + i) * sort.bins()] : 0;
      }
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i < end) visit(first + i, counts[i]);
      }
    }
  };
  int64_t own = 0;
  for_each_count([&](int64_t /*tile*/, int64_t count) { own += count; });

  const int thread = cuda::thread_y() * lanes + cuda::thread_x();
  const int lane = thread % kWarpSize;
  int64_t sum = own;
  for (int distance = lanes; distance < kWarpSize; distance *= 2) {
    const int64_t earlier = cuda::shuffle_from(sum, lane - distance);
    if (lane >= distance) sum += earlier;
  }
  auto* of_warps = reinterpret_cast<int64_t*>(cuda::shared_memory()) + cuda::thread_x();
  if (lane >= kWarpSize - lanes) of_warps[thread / kWarpSize * lanes] = sum;
  cuda::sync_block();
  for (int warp = 0; warp < thread / kWarpSize; ++warp) sum += of_warps[warp * lanes];
  if (cuda::thread_y() == cuda::threads_y() - 1) column[step.tiles * sort.bins()] = sum;
  sum -= own;
  for_each_count([&](int64_t tile, int64_t count) {
    column[tile * sort.bins()] = sum;
    sum += count;
  });
}

// A number for each of a thread's bins.
struct alignas(16) OfBins {
  int64_t each[kOwnBins]{};
};

// In the tiles before this one, and in all.
FUSEGRAD_DEVICE void add_up_tiles(const Sort& sort, int tiles, OfBins& earlier, OfBins& totals) {
  // The sums of this many still have 16 bits.
  constexpr int kInFlight = 8;
  const uint64_t* column = reinterpret_cast<const uint64_t*>(sort.counts) + cuda::thread_x();
  int before[kOwnBins]{};
  int all[kOwnBins]{};
  FUSEGRAD_NO_UNROLL
  for (int first = 0; first < tiles; first += kInFlight) {
    uint64_t words[kInFlight];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      words[i] = first + i < tiles ? column[(first + i) * (sort.bins() / kOwnBins)] : 0;
    }
    uint64_t some = 0;
    uint64_t every = 0;
    FUSEGRAD_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      every += words[i];
      if (first + i < static_cast<int>(cuda::block_index())) some = every;
    }
    for (int i = 0; i < kOwnBins; ++i) {
      before[i] += quarter_of(some, i);
      all[i] += quarter_of(every, i);
    }
  }
  for (int i = 0; i < kOwnBins; ++i) {
    earlier.each[i] = before[i];
    totals.each[i] = all[i];
  }
}

// Writes where this tile's entries of each bin go.
FUSEGRAD_DEVICE void find_targets(const Sort& sort, const Step& step, int64_t* of_warps,
                                  int64_t* targets) {
  OfBins earlier;
  OfBins totals;
  if (has_bins(sort) && step.scanned) {
    const int64_t* column = sort.counts + cuda::thread_x() * kOwnBins;
    earlier = *reinterpret_cast<const OfBins*>(column + int64_t{cuda::block_index()} * sort.bins());
    totals = *reinterpret_cast<const OfBins*>(column + step.tiles * sort.bins());
  } else if (has_bins(sort)) {
    add_up_tiles(sort, static_cast<int>(step.tiles), earlier, totals);
  }
  int64_t total = 0;
  for (const int64_t count : totals.each) total += count;
  int64_t start = scan_bins(sort, total, of_warps);
  if (!has_bins(sort)) return;
  for (int i = 0; i < kOwnBins; ++i) {
    earlier.each[i] += start;
    start += totals.each[i];
  }
  reinterpret_cast<OfBins*>(targets)[cuda::thread_x()] = earlier;
  const bool is_last = cuda::block_index() == 0 && has_last_bins(sort);
  if (is_last && step.digit == 0 && sort.kept != nullptr) *sort.kept = start;
}

template <int kItems>
FUSEGRAD_KERNEL_FOR(kThreads, kMovingBlocks)
move_kernel(FUSEGRAD_CONSTANT Sort sort, Step step) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  int64_t entries[kItems];
  load_tile(sort, step.digit, entries);
  TileSorter<kItems> sorter(sort);
  find_targets(sort, step, sorter.fixed.totals_of_warps, sorter.offsets);
  if (sort.kept != nullptr) {
    bool has_entries = false;
    for (const int64_t entry : entries) has_entries |= entry >= 0;
    if (!cuda::any_in_block(has_entries)) return;
  }
  sorter.sort(entries, step.digit, [&](int bin, int start) { sorter.offsets[bin] -= start; });
  int64_t* output = sort.output_of(step.digit) + cuda::thread_x();
  const int left = sorter.fixed.count - cuda::thread_x();
  FUSEGRAD_UNROLL
  for (int i = 0; i < kItems; ++i) {
    const int64_t entry = sorter.fixed.entries[i * kThreads + cuda::thread_x()];
    int64_t* place = cuda::advance(output, 8 * sorter.offsets[sort.bin_of(entry, step.digit)]);
    if (i * kThreads < left) place[i * kThreads] = entry;
  }
}

template <int kItems>
void sort_tiles(const Context& context, const Sort& pass, int64_t clearing) {
  const auto tiles = ceil_div<int64_t>(pass.ids.count, kItems * kThreads);
  const bool is_scanned = tiles > choices().number("tiles").value_or(kMostUnscanned);
  // Four counts are one sector of memory.
  constexpr int kLanes = 4;
  for (int digit = 0; digit < pass.digits; ++digit) {
    const Step step{digit, tiles, is_scanned};
    cuda::launch(context, cuda::handle_of<&count_kernel<kItems>>(),
                 {tiles + (digit == 0 ? clearing : 0), kThreads, 1, 4 * pass.bins()}, pass, step);
    if (step.scanned) {
      cuda::launch(context, cuda::handle_of<&scan_kernel>(),
                   {pass.bins() / kLanes, kLanes, kThreads / kLanes, 8 * kWarps * kLanes}, pass,
                   step);
    }
    cuda::launch(context, cuda::handle_of<&move_kernel<kItems>>(),
                 {tiles, kThreads, 1, TileSorter<kItems>::shared_bytes(pass)}, pass, step);
  }
}

}  // namespace

void run(const Context& context, DType /*dtype*/, const Sort& pass) {
  const int64_t clearing = ceil_div(pass.cleared_bytes, kClearedPerBlock);
  if (pass.ids.count <= Sort::kGpuTile) {
    return cuda::launch(context, cuda::handle_of<&one_tile_kernel>(),
                        {1 + clearing, kThreads, 1, TileSorter<kFewestItems>::shared_bytes(pass)},
                        pass);
  }
  const int64_t resident =
      int64_t{kMovingBlocks} * kThreads * cuda::profile(context).multiprocessors;
  const auto cost = [&](int items) { return items * ceil_div(pass.ids.count, items * resident); };
  const int quicker = cost(kMostItems) <= cost(kFewestItems) ? kMostItems : kFewestItems;
  if (choices().number("items").value_or(quicker) == kMostItems) {
    return sort_tiles<kMostItems>(context, pass, clearing);
  }
  sort_tiles<kFewestItems>(context, pass, clearing);
}

}  // namespace fusegrad::embedding::gpu
