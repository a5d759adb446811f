// Everything that kernels ask of the GPU beyond plain C++. The tests supply the same names on
// host fibers, and so run the kernels' own source without a GPU.
#pragma once

#ifdef FUSEGRAD_EMULATE_CUDA
#include "emulator/simt.h"
#else

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/cuda/runtime.h"
#include "core/floats.h"

// <cassert> hides it under NDEBUG.
#ifdef __CUDA_ARCH__
extern "C" __host__ __device__ void __assert_fail(const char* assertion, const char* file,
                                                  unsigned line, const char* function) noexcept;
#endif

#define FUSEGRAD_DEVICE __device__ __forceinline__
// The bound caps registers, so that `threads` threads fit one multiprocessor.
#define FUSEGRAD_KERNEL(threads) __global__ __launch_bounds__(threads, 1) void
// The same for several blocks at once.
#define FUSEGRAD_KERNEL_FOR(threads, blocks) __global__ __launch_bounds__(threads, blocks) void
// A kernel parameter that can be passed on by reference without a copy in local memory.
#define FUSEGRAD_CONSTANT const __grid_constant__
#define FUSEGRAD_UNROLL _Pragma("unroll")
#define FUSEGRAD_PRAGMA(words) _Pragma(#words)
#define FUSEGRAD_UNROLL_BY(count) FUSEGRAD_PRAGMA(unroll count)
#define FUSEGRAD_NO_UNROLL _Pragma("unroll 1")

namespace fusegrad::cuda {

template <auto kKernel>
Kernel handle_of() {
  return reinterpret_cast<Kernel>(kKernel);
}

FUSEGRAD_DEVICE int thread_x() { return static_cast<int>(threadIdx.x); }
FUSEGRAD_DEVICE int thread_y() { return static_cast<int>(threadIdx.y); }
FUSEGRAD_DEVICE int threads_x() { return static_cast<int>(blockDim.x); }
FUSEGRAD_DEVICE int threads_y() { return static_cast<int>(blockDim.y); }
FUSEGRAD_DEVICE uint32_t block_index() { return blockIdx.x; }

FUSEGRAD_DEVICE unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

// From sm_90 on, a kernel starts while the one before it in the stream is finishing. Every thread
// must call this before it returns, or touches global memory that that kernel may use.
FUSEGRAD_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, and wait, before this one has finished.
FUSEGRAD_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FUSEGRAD_DEVICE void assume(bool fact) { __builtin_assume(fact); }

FUSEGRAD_DEVICE void sync_warp() { __syncwarp(); }
FUSEGRAD_DEVICE void sync_block() { __syncthreads(); }
// A barrier too.
FUSEGRAD_DEVICE bool any_in_block(bool vote) { return __syncthreads_or(vote ? 1 : 0) != 0; }

// All lanes of the warp take part.
template <class T>
FUSEGRAD_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(0xFFFFFFFFU, value, lane_mask);
}

template <class T>
FUSEGRAD_DEVICE T shuffle_from(T value, int lane) {
  return __shfl_sync(0xFFFFFFFFU, value, lane);
}

// Bit i is lane i's vote. All lanes of the warp take part.
FUSEGRAD_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(0xFFFFFFFFU, vote); }
FUSEGRAD_DEVICE int least_in_warp(int value) { return __reduce_min_sync(0xFFFFFFFFU, value); }
FUSEGRAD_DEVICE int count_bits(uint32_t word) { return __popc(word); }

// Atomic. Integer sums are the same in any order.
FUSEGRAD_DEVICE uint32_t increment(uint32_t* counter) { return atomicAdd(counter, 1U); }
FUSEGRAD_DEVICE void add_atomically(int64_t* sum, int64_t term) {
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(sum), "l"(term));
}

// A device assert, which NDEBUG does not remove.
FUSEGRAD_DEVICE void fail_assertion([[maybe_unused]] const char* message) {
#ifdef __CUDA_ARCH__
  __assert_fail(message, "fusegrad", 0, "");
#endif
}

// A global pointer moved by some bytes. It may be null, or leave its array, if it is then not
// used. The compiler cannot fold the sum into later ones, and so repeat it at every access.
template <class T>
FUSEGRAD_INLINE T* advance(T* pointer, int64_t bytes) {
  auto* moved = reinterpret_cast<T*>(reinterpret_cast<int64_t>(pointer) + bytes);
#ifdef __CUDA_ARCH__
  asm("" : "+l"(moved));
  __builtin_assume(__isGlobal(moved));
#endif
  return moved;
}

FUSEGRAD_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Hides a word's history from the compiler, which then cannot hold on to what it had derived
// from it. Two 16-bit values stay in one register instead of becoming two floats.
FUSEGRAD_DEVICE void forget(uint32_t& word) { asm volatile("" : "+r"(word)); }

// Within a unit in the last place; subnormal numbers count as zero.
FUSEGRAD_DEVICE float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Its error grows with |value|, but stays far below a 16-bit float's.
FUSEGRAD_DEVICE float quick_exp(float value) {
  value *= 1.44269504F;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

FUSEGRAD_DEVICE double reciprocal(double value) { return 1.0 / value; }
FUSEGRAD_DEVICE float reciprocal_sqrt(float value) { return rsqrtf(value); }
FUSEGRAD_DEVICE double reciprocal_sqrt(double value) { return rsqrt(value); }

// The low or the high 16-bit float of a word.
template <class T>
FUSEGRAD_DEVICE float unpack_half(uint32_t word, int half) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(half == 0 ? word << 16 : word & 0xFFFF0000U);
  } else {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(word >> (16 * half))));
  }
}

template <class T>
FUSEGRAD_DEVICE uint32_t pack_halves(float low, float high) {
  uint32_t word = 0;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// All ones in the low half if bit 7 is set, and in the high half if bit 23 is.
FUSEGRAD_DEVICE uint32_t spread_to_halves(uint32_t word) {
  asm("prmt.b32 %0, %0, 0, 0xAA88;" : "+r"(word));
  return word;
}

FUSEGRAD_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Counts the bytes that the blocks of a cluster send into one block's shared memory. Unlike a
// cluster barrier, it does not wait for the senders' stores to global memory. Before sm_90 no
// plan has clusters, and these calls do nothing.
class Mailbox {
 public:
  // One thread opens each mailbox; then the whole cluster passes its barrier.
  FUSEGRAD_DEVICE void open() {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(this)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  }

  // One thread a round tells how much to wait for.
  FUSEGRAD_DEVICE void expect([[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
#endif
  }

  // Writes to the twin of `slot` in the cluster's block `rank`, and tells this mailbox's twin.
  template <class T>
  FUSEGRAD_DEVICE void send([[maybe_unused]] int rank, [[maybe_unused]] T* slot,
                            [[maybe_unused]] T value) {
#if __CUDA_ARCH__ >= 900
    if constexpr (sizeof(T) == 4) {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                   :
                   : "r"(remote(slot, rank)), "f"(value), "r"(remote(this, rank))
                   : "memory");
    } else {
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f64 [%0], %1, [%2];"
                   :
                   : "r"(remote(slot, rank)), "d"(value), "r"(remote(this, rank))
                   : "memory");
    }
#endif
  }

  // Waits for this mailbox's `round`th delivery, counting from 0.
  FUSEGRAD_DEVICE void wait([[maybe_unused]] int round) {
#if __CUDA_ARCH__ >= 900
    uint32_t done = 0;
    while (done == 0) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
          " selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(shared_address(this)), "r"(round & 1)
          : "memory");
    }
#endif
  }

 private:
  static FUSEGRAD_DEVICE uint32_t remote(const void* pointer, int rank) {
    uint32_t address = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(rank));
    return address;
  }

  uint64_t state_;
};

// The two halves of the cluster's barrier, which publishes nothing but the opening of mailboxes.
FUSEGRAD_DEVICE void arrive_at_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

FUSEGRAD_DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

}  // namespace fusegrad::cuda

#endif
