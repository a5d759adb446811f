// All the gradients of a thin linear layer from one read of its inputs.
//
// The sums leave no registers for a warp that only loads, so one thread starts the copies between
// its block's steps.
#include "ops/matmul/tiled/pipeline.h"

namespace fusegrad::matmul::tiled {
namespace {

constexpr int kMaxGroups = 2;

template <class T, bool kRowsContiguous, bool kKContiguous, int kNTiles>
class Block {
 public:
  FUSEGRAD_DEVICE explicit Block(const Backward& pass)
      : pass_(pass),
        group_(cuda::shuffle_from(cuda::thread_x() / cuda::kWarpgroupThreads, 0)),
        w_(reinterpret_cast<cuda::Tile*>(cuda::aligned_shared_memory())),
        d_x_(w_ + pass.groups * kNTiles),
        stages_(d_x_ + pass.groups),
        control_(*reinterpret_cast<Control*>(stage(pass.stages))) {
    // Blocks that read the same rows are adjacent, so that they meet in the L2 cache.
    const uint32_t bands = ceil_div(pass.k, pass.groups * kTile);
    first_k_ = static_cast<int>(cuda::block_index() % bands) * pass.groups * kTile;
    split_ = static_cast<int>(cuda::block_index() / bands);
    control_.template open<T>(1);
  }

  [[nodiscard]] FUSEGRAD_DEVICE bool sums_bias() const {
    return pass_.d_bias.data != nullptr && first_k_ == 0;
  }

  // Blocks take the steps in turn, so that together they read one stretch of memory.
  FUSEGRAD_DEVICE void start() {
    if (cuda::thread_x() == 0) {
      load_w();
      for (int i = 0; i < pass_.stages; ++i) load_step(split_ + i * pass_.splits, i);
    }
    control_.emptied[0].wait(0);
  }

  struct Sums {
    float d_w[32 * kNTiles]{};
    float d_bias[kNTiles][4]{};
  };

  template <bool kSumsBias>
  FUSEGRAD_DEVICE void multiply(const Turn& turn, Sums& sums) {
    const cuda::Tile* g = stage(turn.stage);
    float d_x[32]{};
    const auto pin_sums = [&] {
      cuda::pin(sums.d_w);
      FUSEGRAD_UNROLL
      for (int i = 0; kSumsBias && i < kNTiles; ++i) cuda::pin(sums.d_bias[i]);
    };
    control_.filled[turn.stage].wait(turn.round);
    cuda::pin(d_x);
    pin_sums();
    cuda::wgmma_fence();
    FUSEGRAD_UNROLL
    for (int i = 0; i < kNTiles; ++i) {
      // A product's columns must lie along d_x's lines.
      const cuda::Tile* w = w_ + group_ * kNTiles + i;
      if constexpr (kRowsContiguous) {
        cuda::multiply_tiles<T, kKContiguous, true>(d_x, w, g + i);
      } else {
        cuda::multiply_tiles<T, false, kKContiguous>(d_x, g + i, w);
      }
    }
    cuda::wgmma_commit();
    cuda::multiply_tiles<T, !kRowsContiguous, !kRowsContiguous>(sums.d_w, g + kNTiles + group_, g);
    FUSEGRAD_UNROLL
    for (int i = 0; kSumsBias && i < kNTiles; ++i) {
      cuda::multiply_tiles<T, !kRowsContiguous, false>(sums.d_bias[i], g + i, &control_.ones);
    }
    cuda::wgmma_commit();
    // The last step's d_x must have left its tiles.
    if (cuda::thread_x() == 0) cuda::tma_store_wait();
    cuda::sync_block();
    cuda::wgmma_wait<1>();
    cuda::pin(d_x);
    FUSEGRAD_UNROLL
    for (int i = 0; i < 32; i += 2) {
      d_x_[group_].words[cuda::Tile::word_of(cuda::product_row(i), cuda::product_column(i))] =
          cuda::pack_halves<T>(d_x[i], d_x[i + 1]);
    }
    cuda::wgmma_wait<0>();
    pin_sums();
    // Before the wait, this fence crashes ptxas 12.8.
    cuda::publish_shared_memory();
  }

  template <bool kSumsBias>
  FUSEGRAD_DEVICE void walk() {
    Sums sums;
    Turn turn;
    for (int step = split_; step < pass_.steps; step += pass_.splits, turn.advance(pass_.stages)) {
      multiply<kSumsBias>(turn, sums);
      cuda::sync_block();
      if (cuda::thread_x() == 0) {
        for (int i = 0; i < pass_.groups; ++i) {
          cuda::tma_store(pass_.d_x, origin_of(step, first_k_ + i * kTile), d_x_ + i);
        }
        load_step(step + pass_.stages * pass_.splits, turn.stage);
      }
    }

    if (cuda::thread_x() == 0) cuda::tma_store_wait();
    const int k = first_k_ + group_ * kTile;
    store_product<T>(pass_.d_w, split_, k * pass_.d_w_k_stride,
                     {pass_.k - k, pass_.n, pass_.d_w_k_stride, pass_.d_w_n_stride, false},
                     sums.d_w);
    FUSEGRAD_UNROLL
    for (int i = 0; kSumsBias && i < kNTiles; ++i) {
      if (group_ == 0) store_row_sums<T>(pass_.d_bias, split_, i * kTile, pass_.n, sums.d_bias[i]);
    }
  }

 private:
  // The tiles of g, then a tile of x for each group.
  [[nodiscard]] FUSEGRAD_DEVICE cuda::Tile* stage(int index) const {
    return stages_ + index * (kNTiles + pass_.groups);
  }

  [[nodiscard]] FUSEGRAD_DEVICE cuda::TileOrigin origin_of(int step, int column) const {
    const auto outer = static_cast<int>(static_cast<uint32_t>(step) / pass_.inner_steps);
    const int row = (step - outer * pass_.inner_steps) * kTile;
    return {{kRowsContiguous ? row : column, kRowsContiguous ? column : row, outer}};
  }

  // No stage is ever waited on as emptied, so w borrows the first such barrier.
  FUSEGRAD_DEVICE void load_w() {
    control_.emptied[0].arrive_expecting(pass_.groups * kNTiles);
    for (int i = 0; i < pass_.groups * kNTiles; ++i) {
      const int k = first_k_ + i / kNTiles * kTile;
      const int n = i % kNTiles * kTile;
      cuda::tma_load(w_ + i, pass_.w, {{kKContiguous ? k : n, kKContiguous ? n : k}},
                     control_.emptied[0]);
    }
  }

  FUSEGRAD_DEVICE void load_step(int step, int index) {
    if (step >= pass_.steps) return;
    cuda::MBarrier& filled = control_.filled[index];
    filled.arrive_expecting(kNTiles + pass_.groups);
    for (int i = 0; i < kNTiles; ++i) {
      cuda::tma_load(stage(index) + i, pass_.g, origin_of(step, i * kTile), filled);
    }
    for (int i = 0; i < pass_.groups; ++i) {
      cuda::tma_load(stage(index) + kNTiles + i, pass_.x, origin_of(step, first_k_ + i * kTile),
                     filled);
    }
  }

  const Backward& pass_;
  int group_;
  cuda::Tile* w_;
  cuda::Tile* d_x_;
  cuda::Tile* stages_;
  Control& control_;
  int first_k_;
  int split_;
};

template <class T, bool kRowsContiguous, bool kKContiguous, int kNTiles>
FUSEGRAD_KERNEL(kMaxGroups* cuda::kWarpgroupThreads)
backward_kernel(FUSEGRAD_CONSTANT Backward pass) {
  Block<T, kRowsContiguous, kKContiguous, kNTiles> block(pass);
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  block.start();
  // Every group must take the same branch, as they share barriers.
  if (block.sums_bias()) {
    block.template walk<true>();
  } else {
    block.template walk<false>();
  }
}

}  // namespace

void run(const Context& context, DType dtype, const Backward& pass) {
  const cuda::Kernel kernel = with_layout(
      dtype, pass.rows_are_contiguous, pass.k_is_contiguous, [&](auto zero, auto rows, auto k) {
        using T = decltype(zero);
        constexpr bool kRows = decltype(rows)::value;
        constexpr bool kK = decltype(k)::value;
        return pass.n_tiles == 1   ? cuda::handle_of<&backward_kernel<T, kRows, kK, 1>>()
               : pass.n_tiles == 2 ? cuda::handle_of<&backward_kernel<T, kRows, kK, 2>>()
                                   : cuda::handle_of<&backward_kernel<T, kRows, kK, 4>>();
      });
  const int tiles = pass.groups * (pass.n_tiles + 1) + pass.stages * (pass.n_tiles + pass.groups);
  cuda::launch(context, kernel,
               {int64_t{ceil_div(pass.k, pass.groups * kTile)} * pass.splits,
                pass.groups * cuda::kWarpgroupThreads, 1, tiles * kTileBytes + kSpareBytes},
               pass);
}

}  // namespace fusegrad::matmul::tiled
