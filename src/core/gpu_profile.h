// What planners may know about a GPU. It is plain data, so they are tested without one.
#pragma once

#include <array>
#include <cstdint>

namespace fusegrad {

inline constexpr int kWarpSize = 32;
inline constexpr int kMaxClusterSize = 16;
// The driver sets this much shared memory aside for each block.
inline constexpr int kReservedSharedBytes = 1024;

struct GpuProfile {
  int multiprocessors = 0;
  int shared_bytes_per_multiprocessor = 0;
  int shared_bytes_per_block = 0;
  int64_t l2_bytes = 0;
  // How many clusters of each size run at once when a block fills a multiprocessor. A cluster
  // cannot span two of the chip's partitions, so this is not a plain quotient. Zero: unsupported.
  std::array<int, kMaxClusterSize + 1> clusters{};
  // Whether a kernel may start before the one ahead of it ends: programmatic dependent launch.
  bool starts_kernels_early = false;
  // Whether it has the instructions of cuda/tiles.h, which only compute capability 9.0 does.
  bool has_tiles = false;
};

}  // namespace fusegrad
