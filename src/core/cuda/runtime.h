// The library's whole use of the CUDA runtime. The tests' emulator implements it too.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "core/compiler.h"
#include "core/gpu_profile.h"
#include "fusegrad/context.h"

namespace fusegrad::cuda {

// What `handle_of` in simt.h gives.
using Kernel = const void*;

struct Launch {
  int64_t blocks = 1;
  int threads_x = 1;
  int threads_y = 1;
  int shared_bytes = 0;
  int cluster_size = 1;
};

void launch_with(const Context& context, Kernel kernel, const Launch& shape, void** arguments);

// The arguments must have exactly the types of the kernel's parameters.
template <class... Arguments>
void launch(const Context& context, Kernel kernel, const Launch& shape,
            const Arguments&... arguments) {
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  launch_with(context, kernel, shape, pointers);
}

// Of the part of the current device that the context's stream runs on.
const GpuProfile& profile(const Context& context);
// Of the current device.
std::string obstacle();

// Null for the CPU.
inline const GpuProfile* profile_for([[maybe_unused]] const Context& context) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return &profile(context);
  }
  return nullptr;
}

inline constexpr int kTileSize = 64;

// A tensor, innermost axis first, whose first two axes are cut into the tiles of tiles.h. The first
// stride is 1; the address and the other strides are multiples of 16 bytes.
struct TiledTensor {
  static constexpr int kRank = 5;

  const void* data = nullptr;
  int64_t sizes[kRank]{1, 1, 1, 1, 1};
  int64_t strides[kRank]{1, 8, 8, 8, 8};
  // 2, or 4 for floats, which a load rounds to TF32.
  int element_bytes = 2;
};

// What TMA reads to find its tiles. It must be part of a FUSEGRAD_CONSTANT parameter.
struct alignas(64) TileMap {
  unsigned char bytes[128];
};

TileMap map_tiles(const TiledTensor& tensor);

std::shared_ptr<void> allocate(const Context& context, size_t bytes);
void fill_bytes(const Context& context, void* data, int64_t bytes, uint8_t value);

}  // namespace fusegrad::cuda
