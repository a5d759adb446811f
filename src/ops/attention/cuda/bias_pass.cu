// Sums the scores' gradients into those of the biases.
#include "ops/attention/cuda/products.h"

namespace fusegrad::attention::gpu {
namespace {

constexpr int kNoBucket = INT32_MAX;

struct Arguments {
  Problem problem;
  Sweep sweep;
  BiasPass pass;
};

template <class Products>
class Block {
 public:
  using T = typename Products::T;
  using Real = Wide<T>;
  using Tile = typename Products::Tile;
  static constexpr int kStep = Products::kStep;
  static constexpr int kCount = kStep / 2;

  FUSEGRAD_DEVICE explicit Block(const Arguments& arguments)
      : problem_(arguments.problem),
        sweep_(arguments.sweep),
        pass_(arguments.pass),
        share_(pass_.division.share(pass_.division.tasks() - 1 - cuda::block_index())),
        queries_(cuda::shared_memory(), sweep_.walked, pass_.division.tile_rows),
        keys_(queries_.end(), sweep_.walked, kStep),
        totals_(reinterpret_cast<Real*>(keys_.end())) {}

  [[nodiscard]] FUSEGRAD_DEVICE const Share& share() const { return share_; }

  FUSEGRAD_DEVICE void operator()(const Sequence& sequence, int first) const {
    const int rows = queries_.rows;
    Tile tile(problem_, false, sequence, first, totals_ + rows * (kStep + 1));
    for (int key = tile.reach_of(0, rows).next_tile(0, kStep); key != Reach::kNoTile;
         key = tile.reach_of(0, rows).next_tile(key + kStep, kStep)) {
      Real totals[kCount]{};
      tile.move_to(key, true);
      sum_heads(tile, sequence, first, key, totals);
      if (pass_.time.data != nullptr) add_by_bucket(tile, sequence, totals);
      if (pass_.position.data == nullptr && !pass_.is_dense()) continue;
      // The last tile's have been read, unless there were no heads and so no barrier.
      cuda::sync_block();
      FUSEGRAD_UNROLL
      for (int i = 0; i < kCount; ++i) total_at(own_row(i), cuda::product_column(i)) = totals[i];
      cuda::sync_block();
      const Extent extent{first, key, lesser(rows, sequence.length - first),
                          lesser(kStep, sequence.length - key)};
      pass_.is_dense() ? add_to_dense(sequence, extent) : add_diagonals(extent);
    }
  }

 private:
  // The part of a tile that lies in its sequence.
  struct Extent {
    int first_query;
    int first_key;
    int queries;
    int keys;
  };

  [[nodiscard]] FUSEGRAD_DEVICE int head() const { return greater(share_.head, 0); }

  [[nodiscard]] FUSEGRAD_DEVICE Real& total_at(int row, int column) const {
    return totals_[row * (kStep + 1) + column];
  }

  FUSEGRAD_DEVICE void sum_heads(Tile& tile, const Sequence& sequence, int first, int key,
                                 Real (&totals)[kCount]) const {
    const int end = share_.head == Share::kAll ? problem_.heads : head() + 1;
    for (int each = head(); each < end; ++each) {
      cuda::sync_block();
      queries_.load(sweep_.own, sequence, each, first);
      keys_.load(sweep_.walked, sequence, each, key);
      if (each == head() || problem_.bias.varies_by_head()) tile.read_pairs(each);
      cuda::cp_async_wait();
      cuda::sync_block();
      Real dots[kCount]{};
      Real gradients[kCount]{};
      Products::dot(queries_.scoring, keys_.scoring, dots);
      Products::dot(queries_.values, keys_.values, gradients);
      tile.template activate<true>(dots, gradients);
      FUSEGRAD_UNROLL
      for (int i = 0; i < kCount; ++i) totals[i] += gradients[i];
    }
  }

  // The warp takes the buckets that it has one after another. Times that are in order give few.
  FUSEGRAD_DEVICE void add_by_bucket(const Tile& tile, const Sequence& sequence,
                                     const Real (&totals)[kCount]) const {
    using Bits = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
    tile.for_each_pair([&](int value, int i, int j) {
      tile.slot(value) = bit_cast<Real>(Bits{problem_.bias.bucket(sequence, i, j)});
    });
    int buckets[kCount];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kCount; ++i)
      buckets[i] = tile.is_seen(i) ? static_cast<int>(bit_cast<Bits>(tile.slot(i))) : kNoBucket;
    double* sums =
        pass_.time.of(pass_.division, share_) + cuda::thread_x() / kWarpSize * pass_.time.size;
    for (int bucket = -1; bucket != kNoBucket;) {
      Real sum = 0;
      int next = kNoBucket;
      FUSEGRAD_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (buckets[i] == bucket) sum += totals[i];
        if (buckets[i] > bucket) next = lesser(next, buckets[i]);
      }
      FUSEGRAD_UNROLL
      for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) {
        sum += cuda::shuffle_xor(sum, lanes);
        next = lesser(next, cuda::shuffle_xor(next, lanes));
      }
      if (bucket >= 0 && cuda::thread_x() % kWarpSize == 0) {
        cuda::add_later(sums + pass_.time.entry(bucket, head()), problem_.scale * sum);
      }
      bucket = next;
    }
  }

  FUSEGRAD_DEVICE void add_diagonals(const Extent& extent) const {
    double* sums = pass_.position.of(pass_.division, share_);
    const int origin = extent.first_key - extent.first_query + problem_.bias.middle;
    for (int ahead = cuda::thread_x() + 1 - extent.queries; ahead < extent.keys;
         ahead += cuda::threads_x()) {
      Real sum = 0;
      const int end = lesser(extent.queries, extent.keys - ahead);
      for (int row = greater(-ahead, 0); row < end; ++row) sum += total_at(row, row + ahead);
      cuda::add_later(sums + pass_.position.entry(origin + ahead, head()), problem_.scale * sum);
    }
  }

  FUSEGRAD_DEVICE void add_to_dense(const Sequence& sequence, const Extent& extent) const {
    const PairStrides& strides = pass_.dense_strides;
    // A thread sums a block of the tile: all of a side along which the bias is broadcast.
    const int rows = strides.query != 0 ? 1 : extent.queries;
    const int columns = strides.key != 0 ? 1 : extent.keys;
    const int across = extent.keys / columns;
    for (int index = cuda::thread_x(); index < extent.queries / rows * across;
         index += cuda::threads_x()) {
      const int row = index / across;
      const int column = index % across;
      double sum = 0;
      for (int i = row; i < row + rows; ++i) {
        for (int j = column; j < column + columns; ++j) sum += total_at(i, j);
      }
      const int64_t place =
          strides.at(sequence.index, head(), extent.first_query + row, extent.first_key + column);
      if (pass_.dense_result != nullptr) {
        store_as(problem_.bias.dense_dtype, pass_.dense_result, place, problem_.scale * sum);
      } else {
        cuda::add_later(pass_.dense.of(pass_.division, share_) + place, problem_.scale * sum);
      }
    }
  }

  const Problem& problem_;
  const Sweep& sweep_;
  const BiasPass& pass_;
  Share share_;
  SharedSide<T> queries_;
  SharedSide<T> keys_;
  // The scores' gradients, summed over the block's heads.
  Real* totals_;
};

template <class Products>
FUSEGRAD_KERNEL(kMostWarps* kWarpSize)
bias_kernel(FUSEGRAD_CONSTANT Arguments arguments) {
  cuda::await_earlier_kernels();
  const Division& division = arguments.pass.division;
  const Block<Products> block(arguments);
  for_each_tile(arguments.problem.sequences, division, block.share(), block);
}

}  // namespace

void run(const Context& context, const Problem& problem, const Sweep& sweep, const BiasPass& pass,
         const Plan& plan) {
  const cuda::Kernel kernel = with_products(problem.dtype, plan.arithmetic, [](auto products) {
    return cuda::handle_of<&bias_kernel<decltype(products)>>();
  });
  cuda::launch(context, kernel,
               {pass.division.tasks(), plan.rows / kWarpRows * kWarpSize, 1, plan.shared_bytes},
               Arguments{problem, sweep, pass});
}

}  // namespace fusegrad::attention::gpu
