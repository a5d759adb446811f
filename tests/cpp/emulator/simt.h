// The names of core/cuda/simt.h on host fibers.
//
// Each warp runs as far ahead as barriers let it, first to last or last to first, so that a
// missing barrier changes the result. Shared memory starts as NaN and has its exact size.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/cuda/runtime.h"
#include "core/floats.h"

#define FUSEGRAD_DEVICE inline
#define FUSEGRAD_KERNEL(threads) FUSEGRAD_KERNEL_FOR(threads, 1)
// `void`, for the launch bounds that a GPU can meet.
#define FUSEGRAD_KERNEL_FOR(threads, blocks) \
  std::enable_if_t<((threads) <= 1024 && (threads) * (blocks) <= 2048)>
#define FUSEGRAD_CONSTANT const
#define FUSEGRAD_UNROLL
#define FUSEGRAD_UNROLL_BY(count)
#define FUSEGRAD_NO_UNROLL

namespace fusegrad::emulator {

struct Settings {
  bool reversed = false;
  // Few multiprocessors, so that a small test makes blocks take several rows.
  GpuProfile gpu{2, 228 * 1024, 227 * 1024, int64_t{50} << 20, {0, 0, 1, 1, 1}, false, true};
  int64_t launches = 0;
};

Settings& settings();

// Runs other threads until `ready` holds.
void wait_until(const std::function<bool()>& ready);
int lane();

inline constexpr size_t kMostExchangedBytes = 64;
const void* exchange_bytes(const void* offer, size_t bytes);

// What each lane of the warp offers. It lasts until the thread's next exchange or barrier.
template <class T>
const std::array<T, kWarpSize>& exchange(const T& offer) {
  static_assert(sizeof(T) <= kMostExchangedBytes);
  return *static_cast<const std::array<T, kWarpSize>*>(exchange_bytes(&offer, sizeof(T)));
}

// Work that a GPU does in the background, and that is done here as late as it can be.
using Work = std::vector<std::function<void()>>;

inline void finish(Work& work) {
  for (const auto& step : std::exchange(work, {})) step();
}

// What this thread has started and not yet awaited. It is a fault to end with any.
struct Pending {
  Work copies;
  Work stores;
  Work uncommitted_products;
  std::vector<Work> product_groups;
};

Pending& pending();
// The block's loads that will end on this barrier.
Work& loads_for(const void* barrier);

// The same place in the shared memory of the cluster's block `rank`.
void* twin_in(int rank, void* shared);

template <auto kKernel, class... Parameters>
void call_with(void (* /*kernel*/)(Parameters...), void** arguments) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    kKernel(*static_cast<Parameters*>(arguments[kIndex])...);
  }
  (std::index_sequence_for<Parameters...>{});
}

template <auto kKernel>
void enter(void** arguments) {
  call_with<kKernel>(kKernel, arguments);
}

}  // namespace fusegrad::emulator

namespace fusegrad::cuda {

template <auto kKernel>
Kernel handle_of() {
  return reinterpret_cast<Kernel>(&emulator::enter<kKernel>);
}

int thread_x();
int thread_y();
int threads_x();
int threads_y();
uint32_t block_index();
unsigned char* shared_memory();
void await_earlier_kernels();
inline void admit_next_kernel() {}
void assume(bool fact);
void sync_warp();
void sync_block();
bool any_in_block(bool vote);
void arrive_at_cluster();
void wait_for_cluster();

template <class T>
T shuffle_from(T value, int lane) {
  return emulator::exchange(value)[lane & (kWarpSize - 1)];
}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle_from(value, emulator::lane() ^ lane_mask);
}

inline uint32_t ballot(bool vote) {
  uint64_t votes = 0;
  for (const uint64_t bit : emulator::exchange(uint64_t{vote} << emulator::lane())) votes |= bit;
  return static_cast<uint32_t>(votes);
}

inline int count_bits(uint32_t word) { return std::popcount(word); }
inline int least_in_warp(int value) { return std::ranges::min(emulator::exchange(value)); }
inline uint32_t increment(uint32_t* counter) { return (*counter)++; }
inline void add_atomically(int64_t* sum, int64_t term) { *sum += term; }
// The thread goes on, as others would on a GPU, and the launch throws when it has ended.
void fail_assertion(const char* message);

template <class T>
T* advance(T* pointer, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not leave its array.
  return reinterpret_cast<T*>(reinterpret_cast<int64_t>(pointer) + bytes);
}

// Reads the byte, so that AddressSanitizer checks the address.
inline void prefetch_to_l2(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

inline void forget(uint32_t& /*word*/) {}

template <class T>
T reciprocal(T value) {
  return 1 / value;
}

template <class T>
T reciprocal_sqrt(T value) {
  return 1 / std::sqrt(value);
}

inline float quick_exp(float value) { return std::exp(value); }

template <class T>
float unpack_half(uint32_t word, int half) {
  return widen(T{static_cast<uint16_t>(word >> (16 * half))});
}

template <class T>
uint32_t pack_halves(float low, float high) {
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
}

inline uint32_t spread_to_halves(uint32_t word) {
  return (word >> 7 & 1) * 0xFFFFU | (word >> 23 & 1) * 0xFFFF0000U;
}

class Mailbox {
 public:
  void open() { *this = {}; }

  void expect(int bytes) {
    expecting_ = true;
    receive(-bytes);
  }

  template <class T>
  void send(int rank, T* slot, T value) {
    *static_cast<T*>(emulator::twin_in(rank, slot)) = value;
    static_cast<Mailbox*>(emulator::twin_in(rank, this))->receive(sizeof(T));
  }

  void wait(int round) {
    emulator::wait_until([&] { return (deliveries_ & 1) != (round & 1); });
  }

 private:
  void receive(int bytes) {
    balance_ += bytes;
    if (!expecting_ || balance_ != 0) return;
    expecting_ = false;
    ++deliveries_;
  }

  int32_t balance_ = 0;
  uint16_t deliveries_ = 0;
  bool expecting_ = false;
};

}  // namespace fusegrad::cuda
