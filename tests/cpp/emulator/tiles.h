// The names of core/cuda/tiles.h on the host. Copies and products finish at once, but a store is
// made only when it is awaited, so a tile that is reused too soon changes the result.
#pragma once

#include <cstring>
#include <map>
#include <vector>

#include "emulator/simt.h"

namespace fusegrad::cuda {

inline unsigned char* aligned_shared_memory() { return shared_memory(); }
inline void fence_async_proxy() {}

class MBarrier {
 public:
  void open(int members) {
    *this = {};
    members_ = missing_ = static_cast<int16_t>(members);
  }

  void arrive() { arrive_expecting(0); }

  void arrive_expecting(int tiles) {
    --missing_;
    receive(-tiles);
  }

  void receive(int tiles) {
    balance_ = static_cast<int16_t>(balance_ + tiles);
    if (missing_ != 0 || balance_ != 0) return;
    missing_ = members_;
    ++rounds_;
  }

  void wait(int round) {
    emulator::wait_until([&] { return (rounds_ & 1) != (round & 1); });
  }

 private:
  int16_t members_ = 0;
  int16_t missing_ = 0;
  int16_t balance_ = 0;
  uint16_t rounds_ = 0;
};

inline uint16_t& element_of(const void* tiles, int line, int column) {
  return static_cast<uint16_t*>(
      const_cast<void*>(tiles))[2 * Tile::word_of(line, column) + column % 2];
}

// Calls `visit(element in the tile, element in the tensor or null)`.
template <class Visit>
void for_each_element(const Tile* tile, const TileMap& map, const TileOrigin& at, Visit visit) {
  TiledTensor tensor;
  std::memcpy(&tensor, map.bytes, sizeof(tensor));
  for (int i = 0; i < kTileSize * kTileSize; ++i) {
    const int within[TiledTensor::kRank]{i % kTileSize, i / kTileSize};
    int64_t offset = 0;
    bool inside = true;
    for (int axis = 0; axis < TiledTensor::kRank; ++axis) {
      offset += (at.along[axis] + within[axis]) * tensor.strides[axis];
      inside &= at.along[axis] + within[axis] < tensor.sizes[axis];
    }
    auto* data = static_cast<uint16_t*>(const_cast<void*>(tensor.data));
    visit(element_of(tile, within[1], within[0]), inside ? data + offset : nullptr);
  }
}

inline void tma_load(Tile* tile, const TileMap& map, const TileOrigin& at, MBarrier& barrier) {
  for_each_element(tile, map, at,
                   [](uint16_t& to, const uint16_t* from) { to = from ? *from : 0; });
  barrier.receive(1);
}

inline std::vector<std::function<void()>>& stores_of_this_thread() {
  static std::map<int, std::vector<std::function<void()>>> stores;
  return stores[thread_x()];
}

inline void tma_store(const TileMap& map, const TileOrigin& at, const Tile* tile) {
  stores_of_this_thread().emplace_back([=] {
    for_each_element(tile, map, at, [](uint16_t from, uint16_t* to) {
      if (to != nullptr) *to = from;
    });
  });
}

inline void tma_store_wait() {
  for (const auto& store : std::exchange(stores_of_this_thread(), {})) store();
}

inline void wgmma_fence() { sync_warp(); }
inline void wgmma_commit() {}

template <int kPending>
void wgmma_wait() {
  sync_warp();
}

template <int kCount>
void pin(float (&/*sums*/)[kCount]) {}

template <class T, bool kAcrossA, bool kAcrossB, int kCount>
void multiply_tiles(float (&sums)[kCount], const Tile* a, const void* b) {
  const auto terms_of = [](const void* tiles, bool across, int index) {
    const auto* tile = static_cast<const Tile*>(tiles) + index / kTileSize;
    std::array<float, kTileSize> terms{};
    for (int k = 0; k < kTileSize; ++k) {
      terms[k] = widen(T{across ? element_of(tile, k, index % kTileSize)
                                : element_of(tile, index % kTileSize, k)});
    }
    return terms;
  };
  const std::array rows{terms_of(a, kAcrossA, product_row(0)),
                        terms_of(a, kAcrossA, product_row(2))};
  for (int i = 0; i < kCount; i += i % 2 == 0 ? 1 : 3) {
    const auto column = terms_of(b, kAcrossB, product_column(i));
    for (int k = 0; k < kTileSize; ++k) {
      sums[i] += rows[0][k] * column[k];
      sums[i + 2] += rows[1][k] * column[k];
    }
  }
}

}  // namespace fusegrad::cuda
