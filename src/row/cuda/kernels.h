// Which variants of a program are compiled, and the register budget of each.
#pragma once

#include <span>
#include <vector>

#include "row/cuda/backward.h"
#include "row/cuda/forward.h"
#include "row/engine.h"

namespace fusegrad::row::gpu {

// How many threads fit a multiprocessor's 65,536 registers, in steps of a warp per scheduler.
constexpr int threads_that_fit(int registers) {
  return lesser(65536 / round_up(lesser(registers, 255), 8) / 128 * 128, 1024);
}

template <class Program, class T, int kAccess, int kPacks, bool kLoops = false>
GpuKernel variant() {
  using At = Cursor<T, kAccess, !Program::kBackward>;
  constexpr int kValue = Words<typename At::Value>::kCount;
  // Beside what it holds for each pack, a thread needs addresses and a few values of the pack in
  // hand. The spill check holds these estimates to account.
  if constexpr (Program::kBackward) {
    constexpr int kHeld = Words<LoadedBy<Program, At>>::kCount + 2 * kValue;
    constexpr int kThreads = threads_that_fit(kHeld * kPacks + 4 * kValue + 36);
    return {kAccess, kPacks,
            false,   kThreads,
            0,       cuda::handle_of<&backward_resident<Program, T, kAccess, kPacks, kThreads>>()};
  } else if constexpr (kLoops) {
    constexpr int kHeld = Words<KeptBy<Program, At>>::kCount;
    constexpr int kThreads = threads_that_fit(kHeld * kPacks + 4 * kValue + 40);
    return {kAccess,
            kPacks,
            true,
            kThreads,
            sizeof(KeptBy<Program, At>),
            cuda::handle_of<&forward_looping<Program, T, kAccess, kPacks, kThreads>>()};
  } else {
    constexpr int kHeld =
        Words<KeptBy<Program, At>>::kCount + kValue - Words<Stored<T, kAccess>>::kCount;
    constexpr int kThreads = threads_that_fit(kHeld * kPacks + 2 * kValue + 20);
    return {kAccess, kPacks,
            false,   kThreads,
            0,       cuda::handle_of<&forward_resident<Program, T, kAccess, kPacks, kThreads>>()};
  }
}

template <class Program, class T>
std::vector<GpuKernel> variants() {
  constexpr int kWidest = 16 / sizeof(T);
  // Enough to have 64 bytes in flight.
  constexpr int kLoopPacks = sizeof(LoadedBy<Program, Cursor<T, kWidest, true>>) > 16 ? 2 : 4;
  std::vector<GpuKernel> all{variant<Program, T, 1, 1>()};
  if constexpr (!Program::kBackward) all.push_back(variant<Program, T, 1, 1, true>());
  // float64 is for checking, and has only the plain variants.
  if constexpr (sizeof(T) < 8) {
    all.insert(all.end(), {variant<Program, T, 1, 2>(), variant<Program, T, kWidest, 1>(),
                           variant<Program, T, kWidest, 2>()});
    if constexpr (!Program::kBackward)
      all.push_back(variant<Program, T, kWidest, kLoopPacks, true>());
  }
  if constexpr (sizeof(T) == 2) {
    all.insert(all.end(), {variant<Program, T, 2, 1>(), variant<Program, T, 2, 2>(),
                           variant<Program, T, kWidest, 4>()});
  }
  return all;
}

template <class Program>
std::span<const GpuKernel> kernels(DType dtype) {
  return with_float_type(dtype, [](auto zero) {
    using T = decltype(zero);
    if constexpr (Program::kOnlyHalves && sizeof(T) > 2) {
      return std::span<const GpuKernel>();
    } else {
      static const std::vector<GpuKernel> all = variants<Program, T>();
      return std::span(all);
    }
  });
}

}  // namespace fusegrad::row::gpu

#define FUSEGRAD_CUDA_KERNELS(...)                                                             \
  template std::span<const fusegrad::row::GpuKernel> fusegrad::row::gpu::kernels<__VA_ARGS__>( \
      fusegrad::DType)
