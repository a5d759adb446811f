// Hopper's TMA and wgmma, on tiles in shared memory: 64 x 64 16-bit floats, or 64 x 32 in TF32.
// The tests supply the same names on the host. Files that include this are built for sm_90a alone.
#pragma once

#include <cstdint>

#include "core/cuda/mma.h"

namespace fusegrad::cuda {

// The threads that multiply together: four warps.
inline constexpr int kWarpgroupThreads = 128;

// A line is 128 bytes along the tensor's contiguous axis. Its 16-byte pieces are permuted by the
// line's number, so that reading across lines meets no bank twice. Aligned to 1,024 bytes.
struct Tile {
  uint32_t words[kTileSize * kTileSize / 2];

  static FUSEGRAD_INLINE int place_of(int line, int word) {
    return line * (kTileSize / 2) + (word ^ (line % 8 * 4));
  }

  // The word that holds this 16-bit element and, if `column` is even, the next.
  static FUSEGRAD_INLINE int word_of(int line, int column) { return place_of(line, column / 2); }
};

// Eight lines of ones. Aligned as a tile.
struct Ones {
  uint32_t words[8 * kTileSize / 2];
};

// Goes round a ring of stages.
struct Turn {
  int stage = 0;
  int round = 0;

  FUSEGRAD_DEVICE void advance(int stages) {
    if (++stage < stages) return;
    stage = 0;
    ++round;
  }
};

// A tile's first element, along each axis of its tensor.
struct TileOrigin {
  int along[TiledTensor::kRank];
};

}  // namespace fusegrad::cuda

#ifdef FUSEGRAD_EMULATE_CUDA
#include "emulator/tiles.h"
#else

namespace fusegrad::cuda {

// The launch must ask for 1,024 bytes to spare.
FUSEGRAD_DEVICE unsigned char* aligned_shared_memory() {
  return shared_memory() + (0U - shared_address(shared_memory())) % 1024;
}

// Makes this thread's writes to shared memory visible to TMA and wgmma.
FUSEGRAD_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async;" ::: "memory"); }

// The same without waiting for global memory. It serves for barriers that it has opened too.
FUSEGRAD_DEVICE void publish_shared_memory() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// After it, loads see all that has reached the L2 cache.
FUSEGRAD_DEVICE void fence_device() {
#if CUDART_VERSION >= 12080
  asm volatile("fence.acquire.gpu;" ::: "memory");
#else
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#endif
}

// For barriers that other blocks of the cluster will use, before the cluster's own barrier.
FUSEGRAD_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// True in one lane. ptxas knows that, and gives the lane's TMA instructions no loop over lanes.
FUSEGRAD_DEVICE bool elect_one() {
  uint32_t is_elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }"
               : "=r"(is_elected));
  return is_elected != 0;
}

// A round ends when all its members have arrived, and all the bytes that they expect.
class MBarrier {
 public:
  // One thread opens it, and publishes that before the block's barrier.
  FUSEGRAD_DEVICE void open(int members) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(members)
                 : "memory");
  }

  FUSEGRAD_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // At its twin in the cluster's block `rank`.
  FUSEGRAD_DEVICE void arrive_in(int rank) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
                 "r"(rank)
                 : "memory");
  }

  // Arrives when the `cp_async` copies that this thread has started are done.
  FUSEGRAD_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  FUSEGRAD_DEVICE void arrive_expecting(int tiles) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(tiles * int{sizeof(Tile)})
        : "memory");
  }

  // Rounds count from 0.
  FUSEGRAD_DEVICE void wait(int round) {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 " @!p bra again; }" ::"r"(shared_address(this)),
                 "r"(round & 1)
                 : "memory");
  }

 private:
  uint64_t state_;
};

// The reverse of `ldmatrix`.
FUSEGRAD_DEVICE void stmatrix(void* row, const Fragment& fragment) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(fragment.words[0]), "r"(fragment.words[1]), "r"(fragment.words[2]), "r"(fragment.words[3])
      : "memory");
}

// A warpgroup gives registers up, so that others in its block can claim them.
template <int kLeft>
FUSEGRAD_DEVICE void yield_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kLeft));
}

template <int kTotal>
FUSEGRAD_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTotal));
}

FUSEGRAD_DEVICE void prefetch_map(const TileMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Elements outside the tensor load as zeros.
FUSEGRAD_DEVICE void tma_load(Tile* tile, const TileMap& map, const TileOrigin& at,
                              MBarrier& barrier) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(tile)),
               "l"(&map), "r"(shared_address(&barrier)), "r"(at.along[0]), "r"(at.along[1]),
               "r"(at.along[2]), "r"(at.along[3]), "r"(at.along[4])
               : "memory");
}

// The same into both blocks of a cluster of two, each of whose barriers gets the bytes.
FUSEGRAD_DEVICE void tma_load_for_pair(Tile* tile, const TileMap& map, const TileOrigin& at,
                                       MBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(tile)),
      "l"(&map), "r"(shared_address(&barrier)), "r"(at.along[0]), "r"(at.along[1]),
      "r"(at.along[2]), "r"(at.along[3]), "r"(at.along[4]), "h"(uint16_t{3})
      : "memory");
}

// Elements outside the tensor are left out. The tile is in use until this thread awaits its stores.
FUSEGRAD_DEVICE void tma_store(const TileMap& map, const TileOrigin& at, const Tile* tile) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];"
      " cp.async.bulk.commit_group;" ::"r"(shared_address(tile)),
      "l"(&map), "r"(at.along[0]), "r"(at.along[1]), "r"(at.along[2]), "r"(at.along[3]),
      "r"(at.along[4])
      : "memory");
}

FUSEGRAD_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// As `add_later`, for 16 aligned bytes.
FUSEGRAD_DEVICE void add_four_later(float* sums, const float (&terms)[4]) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(terms[0]),
               "f"(terms[1]), "f"(terms[2]), "f"(terms[3])
               : "memory");
}

// wgmma runs in the background, in commit groups. A warpgroup's threads all make these calls.
FUSEGRAD_DEVICE void wgmma_fence() {
  // Lanes may leave a barrier's loop at different times, and these instructions need them together.
  sync_warp();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FUSEGRAD_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Until only the last `kPending` groups may still be running.
template <int kPending>
FUSEGRAD_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving its own use of the sums across `wgmma_fence` or a wait.
template <int kCount>
FUSEGRAD_DEVICE void pin(float (&sums)[kCount]) {
  FUSEGRAD_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
FUSEGRAD_DEVICE void pin(Fragment (&fragments)[kCount]) {
  FUSEGRAD_UNROLL
  for (int i = 0; i < 4 * kCount; ++i) {
    asm volatile("" : "+r"(fragments[i / 4].words[i % 4])::"memory");
  }
}

// Describes 16 terms of the sum, from `part` * 16 on. Eight lines are 1,024 bytes apart, the next
// 64 rows or columns are `kApart` tiles away, and lines are permuted as 128-byte ones are.
template <bool kLinesAreTerms, int kApart = 1>
FUSEGRAD_DEVICE uint64_t describe_tiles(const void* tiles, int part) {
  // It counts in units of 16 bytes. Along a line, the fifth part is in the next tile.
  const uint32_t further = kLinesAreTerms ? part * 128 : part / 4 * 512 + part % 4 * 2;
  const uint32_t first = (shared_address(tiles) & 0x3FFFFU) >> 4;
  return 1ULL << 62 | 64ULL << 32 |
         (first + (((kLinesAreTerms ? 512U * kApart : 1U) << 16) + further));
}

// clang-format off
#define FUSEGRAD_NAMES_0 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FUSEGRAD_NAMES_1 \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FUSEGRAD_NAMES_2 \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FUSEGRAD_NAMES_3 \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
  "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FUSEGRAD_4(as, i) as(sums[i]), as(sums[(i) + 1]), as(sums[(i) + 2]), as(sums[(i) + 3])
#define FUSEGRAD_16(as, i) \
  FUSEGRAD_4(as, i), FUSEGRAD_4(as, (i) + 4), FUSEGRAD_4(as, (i) + 8), FUSEGRAD_4(as, (i) + 12)
#define FUSEGRAD_SUMS_32(i) FUSEGRAD_16("+f", i), FUSEGRAD_16("+f", (i) + 16)
#define FUSEGRAD_WGMMA_AS(type, inputs, columns, operands, ...) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." type "." type " " operands \
               : __VA_ARGS__ : FUSEGRAD_##inputs)
#define FUSEGRAD_TILES "l"(a), "l"(b), "n"(int{kAcrossA}), "n"(int{kAcrossB})
#define FUSEGRAD_FRAGMENT "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "l"(b)
#define FUSEGRAD_LINES "l"(a), "l"(b)
#define FUSEGRAD_WGMMA(...) \
  if constexpr (std::is_same_v<T, BFloat16>) FUSEGRAD_WGMMA_AS("bf16", __VA_ARGS__); \
  else FUSEGRAD_WGMMA_AS("f16", __VA_ARGS__)

template <class T, bool kAcrossA, bool kAcrossB, int kCount>
FUSEGRAD_DEVICE void wgmma(float (&sums)[kCount], uint64_t a, uint64_t b) {
  if constexpr (kCount == 4) {
    FUSEGRAD_WGMMA(TILES, "8", "{%0, %1, %2, %3}, %4, %5, 1, 1, 1, %6, %7;", FUSEGRAD_4("+f", 0));
  } else if constexpr (kCount == 32) {
    FUSEGRAD_WGMMA(TILES, "64", "{" FUSEGRAD_NAMES_0 "}, %32, %33, 1, 1, 1, %34, %35;", FUSEGRAD_SUMS_32(0));
  } else if constexpr (kCount == 64) {
    FUSEGRAD_WGMMA(TILES, "128", "{" FUSEGRAD_NAMES_0 ", " FUSEGRAD_NAMES_1 "}, %64, %65, 1, 1, 1, %66, %67;",
                   FUSEGRAD_SUMS_32(0), FUSEGRAD_SUMS_32(32));
  } else {
    static_assert(kCount == 128);
    FUSEGRAD_WGMMA(TILES, "256", "{" FUSEGRAD_NAMES_0 ", " FUSEGRAD_NAMES_1 ", " FUSEGRAD_NAMES_2 ", "
                   FUSEGRAD_NAMES_3 "}, %128, %129, 1, 1, 1, %130, %131;",
                   FUSEGRAD_SUMS_32(0), FUSEGRAD_SUMS_32(32), FUSEGRAD_SUMS_32(64), FUSEGRAD_SUMS_32(96));
  }
}

// 32 bytes of the terms of `dot_lines`. The first such part replaces the sums.
#define FUSEGRAD_DOT(as, adds) \
  if constexpr (sizeof(T) == 2) { \
    FUSEGRAD_WGMMA(LINES, "64", "{" FUSEGRAD_NAMES_0 "}, %32, %33, " adds ", 1, 1, 0, 0;", \
                   FUSEGRAD_16(as, 0), FUSEGRAD_16(as, 16)); \
  } else { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 {" FUSEGRAD_NAMES_0 "}, %32, %33, " \
                 adds ", 1, 1;" : FUSEGRAD_16(as, 0), FUSEGRAD_16(as, 16) : FUSEGRAD_LINES); \
  }

template <class T>
FUSEGRAD_DEVICE void dot_part(float (&sums)[32], uint64_t a, uint64_t b, bool is_first) {
  if (is_first) { FUSEGRAD_DOT("=f", "0") } else { FUSEGRAD_DOT("+f", "1") }
}

#define FUSEGRAD_WIDE_DOT(as, adds) \
  FUSEGRAD_WGMMA(LINES, "128", "{" FUSEGRAD_NAMES_0 ", " FUSEGRAD_NAMES_1 "}, %64, %65, " adds ", 1, 1, 0, 0;", \
                 FUSEGRAD_16(as, 0), FUSEGRAD_16(as, 16), FUSEGRAD_16(as, 32), FUSEGRAD_16(as, 48))

template <class T>
FUSEGRAD_DEVICE void dot_part(float (&sums)[64], uint64_t a, uint64_t b, bool is_first) {
  if (is_first) { FUSEGRAD_WIDE_DOT("=f", "0"); } else { FUSEGRAD_WIDE_DOT("+f", "1"); }
}

template <class T, int kCount>
FUSEGRAD_DEVICE void wgmma(float (&sums)[kCount], const Fragment& a, uint64_t b) {
  if constexpr (kCount == 32) {
    FUSEGRAD_WGMMA(FRAGMENT, "64", "{" FUSEGRAD_NAMES_0 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;",
                   FUSEGRAD_SUMS_32(0));
  } else if constexpr (kCount == 64) {
    FUSEGRAD_WGMMA(FRAGMENT, "128", "{" FUSEGRAD_NAMES_0 ", " FUSEGRAD_NAMES_1 "}, "
                   "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;", FUSEGRAD_SUMS_32(0), FUSEGRAD_SUMS_32(32));
  } else {
    static_assert(kCount == 128);
    FUSEGRAD_WGMMA(FRAGMENT, "256", "{" FUSEGRAD_NAMES_0 ", " FUSEGRAD_NAMES_1 ", " FUSEGRAD_NAMES_2 ", "
                   FUSEGRAD_NAMES_3 "}, {%128, %129, %130, %131}, %132, 1, 1, 1, 1;",
                   FUSEGRAD_SUMS_32(0), FUSEGRAD_SUMS_32(32), FUSEGRAD_SUMS_32(64), FUSEGRAD_SUMS_32(96));
  }
}
// clang-format on

// sums += a * b over 64 terms. `a` is one tile of rows, and `b` a tile for each 64 columns, or
// `Ones`. An operand is summed across its lines if its flag is set, and otherwise along them.
template <class T, bool kAcrossA, bool kAcrossB, int kCount>
FUSEGRAD_DEVICE void multiply_tiles(float (&sums)[kCount], const Tile* a, const void* b) {
  FUSEGRAD_UNROLL
  for (int part = 0; part < 4; ++part) {
    wgmma<T, kAcrossA, kAcrossB>(sums, describe_tiles<kAcrossA>(a, part),
                                 describe_tiles<kAcrossB>(b, part));
  }
}

// The same with 64 terms of `a` in registers, which are in use until the wait. `b` is summed
// across, and its tiles are `kApart` apart.
template <class T, int kApart = 1, int kCount>
FUSEGRAD_DEVICE void multiply_tiles(float (&sums)[kCount], const Fragment (&a)[4], const Tile* b) {
  FUSEGRAD_UNROLL
  for (int part = 0; part < 4; ++part) {
    wgmma<T>(sums, a[part], describe_tiles<true, kApart>(b, part));
  }
}

// dots = each line of `a` times each line of `b`, over `kTiles` tiles. A float is TF32.
// With 64 dots, `b` has 128 lines: two tiles for each of `a`'s.
// `a` must not be kept in registers across a loop: ptxas 13.0 can overwrite them after their first
// use.
template <class T, int kTiles, int kCount>
FUSEGRAD_DEVICE void dot_lines(float (&dots)[kCount], const Tile* a, const Tile* b) {
  FUSEGRAD_UNROLL
  for (int part = 0; part < 4 * kTiles; ++part) {
    dot_part<T>(dots, describe_tiles<false>(a, part),
                describe_tiles<false>(b, part / 4 * (kCount / 8) + part % 4), part == 0);
  }
}

}  // namespace fusegrad::cuda

#endif
