// The names of core/cuda/tiles.h on the host. Loads, products and stores are made only when they
// are awaited, and a load spoils its tile at once. So a missing wait changes the result, as does a
// tile or a register that is reused too soon.
#pragma once

#include <cstring>

#include "emulator/simt.h"

namespace fusegrad::cuda {

inline unsigned char* aligned_shared_memory() { return shared_memory(); }
inline void fence_async_proxy() {}
inline void fence_device() {}
inline void publish_shared_memory() {}
inline void publish_barriers() {}

inline bool elect_one() {
  sync_warp();
  return emulator::lane() == 0;
}

class MBarrier {
 public:
  void open(int members) {
    *this = {};
    members_ = missing_ = static_cast<int16_t>(members);
  }

  void arrive() { arrive_expecting(0); }

  void arrive_in(int rank) { static_cast<MBarrier*>(emulator::twin_in(rank, this))->arrive(); }

  void arrive_after_copies() {
    emulator::loads_for(this).emplace_back(
        [this, copies = std::exchange(emulator::pending().copies, {})]() mutable {
          emulator::finish(copies);
          arrive();
        });
  }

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
    emulator::Work& loads = emulator::loads_for(this);
    const auto has_ended = [&] { return (rounds_ & 1) != (round & 1); };
    while (!has_ended()) {
      emulator::wait_until([&] { return has_ended() || !loads.empty(); });
      if (!has_ended()) emulator::finish(loads);
    }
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

inline TiledTensor tensor_of(const TileMap& map) {
  TiledTensor tensor;
  std::memcpy(&tensor, map.bytes, sizeof(tensor));
  return tensor;
}

// Calls `visit(element in the tile, element in the tensor or null)`.
template <class Element, class Visit>
void for_each_element(const Tile* tile, const TileMap& map, const TileOrigin& at, Visit visit) {
  constexpr int kPerWord = 4 / sizeof(Element);
  constexpr int kColumns = kTileSize / 2 * kPerWord;
  const TiledTensor tensor = tensor_of(map);
  auto* elements = reinterpret_cast<Element*>(const_cast<Tile*>(tile));
  auto* data = static_cast<Element*>(const_cast<void*>(tensor.data));
  for (int i = 0; i < kTileSize * kColumns; ++i) {
    const int within[TiledTensor::kRank]{i % kColumns, i / kColumns};
    // Addresses wrap round.
    uint64_t offset = 0;
    bool inside = true;
    for (int axis = 0; axis < TiledTensor::kRank; ++axis) {
      offset += static_cast<uint64_t>(at.along[axis] + within[axis]) * tensor.strides[axis];
      inside &= at.along[axis] + within[axis] < tensor.sizes[axis];
    }
    visit(elements[kPerWord * Tile::place_of(within[1], within[0] / kPerWord) + i % kPerWord],
          inside ? data + static_cast<int64_t>(offset) : nullptr);
  }
}

inline void stmatrix(void* row, const Fragment& fragment) {
  const auto& rows = emulator::exchange(row);
  const int lane = emulator::lane();
  for (int m = 0; m < 4; ++m)
    static_cast<uint32_t*>(rows[8 * m + lane / 4])[lane % 4] = fragment.words[m];
}

template <int kLeft>
void yield_registers() {}
template <int kTotal>
void claim_registers() {}
inline void prefetch_map(const TileMap& /*map*/) {}

inline void tma_load(Tile* tile, const TileMap& map, const TileOrigin& at, MBarrier& barrier) {
  std::memset(tile, 0xFF, sizeof(Tile));
  emulator::loads_for(&barrier).emplace_back([tile, &map, at, &barrier] {
    if (tensor_of(map).element_bytes == 2) {
      for_each_element<uint16_t>(tile, map, at,
                                 [](uint16_t& to, const uint16_t* from) { to = from ? *from : 0; });
    } else {
      for_each_element<float>(tile, map, at, [](float& to, const float* from) {
        to = from ? bit_cast<float>(to_tf32(*from)) : 0;
      });
    }
    barrier.receive(1);
  });
}

inline void tma_load_for_pair(Tile* tile, const TileMap& map, const TileOrigin& at,
                              MBarrier& barrier) {
  for (int rank = 0; rank < 2; ++rank) {
    tma_load(static_cast<Tile*>(emulator::twin_in(rank, tile)), map, at,
             *static_cast<MBarrier*>(emulator::twin_in(rank, &barrier)));
  }
}

inline void tma_store(const TileMap& map, const TileOrigin& at, const Tile* tile) {
  emulator::pending().stores.emplace_back([=] {
    for_each_element<uint16_t>(tile, map, at, [](uint16_t from, uint16_t* to) {
      if (to != nullptr) *to = from;
    });
  });
}

inline void tma_store_wait() { emulator::finish(emulator::pending().stores); }

inline void add_four_later(float* sums, const float (&terms)[4]) {
  assume(reinterpret_cast<uintptr_t>(sums) % 16 == 0);
  for (int i = 0; i < 4; ++i) sums[i] += terms[i];
}

inline void wgmma_fence() { sync_warp(); }

inline void wgmma_commit() {
  emulator::Pending& pending = emulator::pending();
  pending.product_groups.push_back(std::exchange(pending.uncommitted_products, {}));
}

template <int kPending>
void wgmma_wait() {
  auto& groups = emulator::pending().product_groups;
  for (; groups.size() > kPending; groups.erase(groups.begin())) emulator::finish(groups.front());
  sync_warp();
}

template <class Registers>
void pin(Registers& /*registers*/) {}

using Terms = std::array<float, kTileSize>;

template <class T>
Terms terms_of(const void* tiles, bool across, int index, int apart = 1) {
  const auto* tile = static_cast<const Tile*>(tiles) + index / kTileSize * apart;
  Terms terms{};
  const int own = index % kTileSize;
  for (int k = 0; k < 2 * kTileSize / int{sizeof(T)}; ++k) {
    if constexpr (sizeof(T) == 2) {
      terms[k] = widen(T{across ? element_of(tile, k, own) : element_of(tile, own, k)});
    } else {
      terms[k] = bit_cast<float>(tile->words[Tile::place_of(own, k)] & ~0x1FFFU);
    }
  }
  return terms;
}

// `rows` are the thread's two of the first factor.
template <class T, int kCount>
void add_products(float (&sums)[kCount], const std::array<Terms, 2>& rows, const void* b,
                  bool across, int apart = 1) {
  for (int i = 0; i < kCount; i += i % 2 == 0 ? 1 : 3) {
    const Terms column = terms_of<T>(b, across, product_column(i), apart);
    for (int k = 0; k < kTileSize; ++k) {
      sums[i] += rows[0][k] * column[k];
      sums[i + 2] += rows[1][k] * column[k];
    }
  }
}

template <class T, bool kAcrossA, bool kAcrossB, int kCount>
void multiply_tiles(float (&sums)[kCount], const Tile* a, const void* b) {
  emulator::pending().uncommitted_products.emplace_back([&sums, a, b] {
    const std::array rows{terms_of<T>(a, kAcrossA, product_row(0)),
                          terms_of<T>(a, kAcrossA, product_row(2))};
    add_products<T>(sums, rows, b, kAcrossB);
  });
}

template <class T, int kApart = 1, int kCount>
void multiply_tiles(float (&sums)[kCount], const Fragment (&a)[4], const Tile* b) {
  emulator::pending().uncommitted_products.emplace_back([&sums, &a, b] {
    const auto& lanes = emulator::exchange(std::array{a[0], a[1], a[2], a[3]});
    std::array<Terms, 2> rows{};
    for (int k = 0; k < kTileSize; ++k) {
      const Fragment& fragment = lanes[emulator::lane() / 4 * 4 + k % 8 / 2][k / 16];
      for (int half = 0; half < 2; ++half) {
        rows[half][k] = unpack_half<T>(fragment.words[k % 16 / 8 * 2 + half], k % 2);
      }
    }
    add_products<T>(sums, rows, b, true, kApart);
  });
}

template <class T, int kTiles, int kCount>
void dot_lines(float (&dots)[kCount], const Tile* a, const Tile* b) {
  emulator::pending().uncommitted_products.emplace_back(
      [&dots] { std::memset(dots, 0, sizeof(dots)); });
  for (int i = 0; i < kTiles; ++i)
    multiply_tiles<T, false, false>(dots, a + i, b + i * (kCount / 32));
}

}  // namespace fusegrad::cuda
