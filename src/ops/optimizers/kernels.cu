// The optimisers on the GPU. One launch takes a batch of parameters, and each block a part of one.
//
// A small launch before it counts their steps, so that a CUDA graph can replay both.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/alignment.h"
#include "core/cuda/run.h"
#include "core/workspace.h"
#include "ops/embedding/load_ids.h"
#include "ops/optimizers/update.h"

namespace fusegrad::optimizers::gpu {
namespace {

constexpr int kThreads = 256;
// The adjacent elements that a thread takes where alignment allows: 16 bytes of the state.
constexpr int kWide = 4;
// The accesses of one thread. Adagrad's are more in a row that its team cannot span so.
constexpr int kAdamTurns = 4;
constexpr int kAdagradTurns = 2;

struct Batch {
  static constexpr int kCapacity = 32;

  Update updates[kCapacity];
  int64_t first_blocks[kCapacity];
  // The threads that share a row of Adagrad's, a power of two.
  int16_t lanes[kCapacity];
  bool is_aligned[kCapacity];
  int count = 0;
  // One for each update.
  void* factors = nullptr;

  [[nodiscard]] FUSEGRAD_DEVICE int of_this_block() const {
    int index = 0;
    FUSEGRAD_UNROLL
    for (int step = kCapacity / 2; step > 0; step /= 2) {
      if (index + step < count && first_blocks[index + step] <= cuda::block_index()) index += step;
    }
    return index;
  }
};

static_assert(sizeof(Batch) + sizeof(Rule) <= 4096, "the limit of a kernel's parameters");

template <class Real>
FUSEGRAD_KERNEL(Batch::kCapacity)
begin_kernel(FUSEGRAD_CONSTANT Batch batch, FUSEGRAD_CONSTANT Rule rule) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int index = cuda::thread_x();
  if (index >= batch.count) return;
  static_cast<Factors<Real>*>(batch.factors)[index] = begin_step<Real>(rule, batch.updates[index]);
}

// The weight's row for one of the gradient's; or -1, if there is none.
FUSEGRAD_DEVICE int64_t checked_id(const Update& update, int64_t row) {
  if (row >= (update.counted != nullptr ? *update.counted : update.rows)) return -1;
  const int64_t id = update.id_of(row);
  if (id >= 0 && id < update.table_rows) return id;
  embedding::gpu::report_bad_id();
  return -1;
}

template <class T, int kAccess>
FUSEGRAD_DEVICE void load_grad(const Update& update, int64_t at, Wide<T> (&grad)[kAccess]) {
  const auto load_from = [&](const auto* data) {
    const auto run = cuda::Run<std::remove_cvref_t<decltype(*data)>, kAccess>::load(data + at);
    for (int i = 0; i < kAccess; ++i) grad[i] = run[i];
  };
  if (sizeof(T) == 2 && update.has_wide_grad) {
    load_from(static_cast<const Wide<T>*>(update.grad));
  } else {
    load_from(static_cast<const T*>(update.grad));
  }
}

// `key` is that of the first value.
template <class T, int kAccess>
FUSEGRAD_DEVICE void store_weights(T* to, Wide<T> (&values)[kAccess], uint32_t key) {
  if constexpr (sizeof(T) == 2) {
    for (int i = 0; i < kAccess; ++i) values[i] = dither<T>(values[i], scramble(key + i));
  }
  cuda::Run<T, kAccess>::rounded(values).store(to);
}

template <class T, int kAccess>
FUSEGRAD_DEVICE void adam(const Update& update, const Factors<Wide<T>>& factors, int64_t block) {
  using Real = Wide<T>;
  using State = cuda::Run<Real, kAccess>;
  FUSEGRAD_NO_UNROLL
  for (int turn = 0; turn < kAdamTurns; ++turn) {
    const int64_t at = ((block * kAdamTurns + turn) * kThreads + cuda::thread_x()) * kAccess;
    const int64_t row = at < update.width ? 0 : at / update.width;
    const int64_t id = checked_id(update, row);
    if (id < 0) return;
    const int64_t column = at - row * update.width;
    const int64_t place = id * update.width + column;
    T* weights = static_cast<T*>(update.weight) + id * update.weight_stride + column;
    const auto old = cuda::Run<T, kAccess>::load(weights);
    State mean = State::load(static_cast<Real*>(update.mean) + place);
    State squares = State::load(static_cast<Real*>(update.squares) + place);
    Real grad[kAccess];
    load_grad<T>(update, at, grad);
    Real values[kAccess];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kAccess; ++i) {
      values[i] = old[i];
      factors.adam(grad[i], values[i], mean.words[i], squares.words[i]);
    }
    mean.store(static_cast<Real*>(update.mean) + place);
    squares.store(static_cast<Real*>(update.squares) + place);
    store_weights(weights, values, factors.key + static_cast<uint32_t>(place));
  }
}

// The whole block takes part. It also orders the team's accesses to memory.
template <class Real>
FUSEGRAD_DEVICE Real sum_over_team(Real value, int lanes) {
  for (int mask = lesser(lanes, kWarpSize) / 2; mask > 0; mask /= 2) {
    value += cuda::shuffle_xor(value, mask);
  }
  cuda::sync_warp();
  if (lanes <= kWarpSize) return value;
  auto* of_warps = reinterpret_cast<Real*>(cuda::shared_memory());
  if (cuda::thread_x() % kWarpSize == 0) of_warps[cuda::thread_x() / kWarpSize] = value;
  cuda::sync_block();
  const Real* of_team = of_warps + (cuda::thread_x() & -lanes) / kWarpSize;
  value = 0;
  for (int warp = 0; warp < lanes / kWarpSize; ++warp) value += of_team[warp];
  return value;
}

template <class T, int kAccess>
FUSEGRAD_DEVICE void adagrad(const Update& update, const Factors<Wide<T>>& factors, int64_t block,
                             int lanes) {
  using Real = Wide<T>;
  const int lane = cuda::thread_x() & (lanes - 1);
  const int64_t row = block * (kThreads / lanes) + cuda::thread_x() / lanes;
  const int64_t found = checked_id(update, row);
  const int64_t width = found >= 0 ? update.width : 0;
  const auto id = greater<int64_t>(found, 0);
  T* weights = static_cast<T*>(update.weight) + id * update.weight_stride;
  Real* sums = static_cast<Real*>(update.squares) + id;
  Real sum = found >= 0 ? *sums : 0;
  // All of a turn's loads are issued before the first is used.
  const auto for_each_turn = [&](auto begin, auto finish) {
    for (int64_t first = lane * kAccess; first < width; first += kAdagradTurns * lanes * kAccess) {
      Real grad[kAdagradTurns][kAccess]{};
      cuda::Run<T, kAccess> old[kAdagradTurns]{};
      FUSEGRAD_UNROLL
      for (int turn = 0; turn < kAdagradTurns; ++turn) {
        const int64_t at = first + turn * lanes * kAccess;
        if (at >= width) continue;
        begin(at, old[turn]);
        load_grad<T>(update, row * width + at, grad[turn]);
      }
      FUSEGRAD_UNROLL
      for (int turn = 0; turn < kAdagradTurns; ++turn) {
        const int64_t at = first + turn * lanes * kAccess;
        if (at < width) finish(at, old[turn], grad[turn]);
      }
    }
  };

  // A lane may take millions of columns.
  double squares = 0;
  for_each_turn([&](int64_t at, auto& /*old*/) { cuda::prefetch_to_l2(weights + at); },
                [&](int64_t /*at*/, const auto& /*old*/, const auto& grad) {
                  Real part = 0;
                  for (const Real value : grad) part = std::fma(value, value, part);
                  squares += part;
                });
  const Real rate =
      factors.adagrad(sum_over_team(static_cast<Real>(squares), lanes), update.width, sum);
  if (found >= 0 && lane == 0) *sums = sum;
  const uint32_t key = factors.key + static_cast<uint32_t>(id * width);
  for_each_turn([&](int64_t at, auto& old) { old = cuda::Run<T, kAccess>::load(weights + at); },
                [&](int64_t at, const auto& old, const auto& grad) {
                  Real values[kAccess];
                  for (int i = 0; i < kAccess; ++i) {
                    values[i] = old[i] * factors.decay - grad[i] * rate;
                  }
                  store_weights(weights + at, values, key + static_cast<uint32_t>(at));
                });
}

template <class T, bool kIsAdam>
FUSEGRAD_KERNEL_FOR(kThreads, sizeof(T) == 8 ? 2 : 4)
update_kernel(FUSEGRAD_CONSTANT Batch batch) {
  const int index = batch.of_this_block();
  const Update& update = batch.updates[index];
  const int64_t block = cuda::block_index() - batch.first_blocks[index];
  cuda::await_earlier_kernels();
  const auto factors = static_cast<const Factors<Wide<T>>*>(batch.factors)[index];
  const auto run = [&](auto access) {
    if constexpr (kIsAdam) {
      adam<T, decltype(access)::value>(update, factors, block);
    } else {
      adagrad<T, decltype(access)::value>(update, factors, block, batch.lanes[index]);
    }
  };
  if constexpr (sizeof(T) < 8) {
    if (batch.is_aligned[index]) return run(std::integral_constant<int, kWide>{});
  }
  run(std::integral_constant<int, 1>{});
}

bool allows_wide_access(DType dtype, const Update& update) {
  const auto suits = [](const void* data, int element_bytes) {
    return is_aligned(data, kWide * element_bytes);
  };
  const int bytes = size_of(dtype);
  return bytes < 8 && (update.width | update.weight_stride) % kWide == 0 &&
         suits(update.weight, bytes) && suits(update.grad, update.has_wide_grad ? 4 : bytes) &&
         (update.mean == nullptr || (suits(update.mean, 4) && suits(update.squares, 4)));
}

// Returns the blocks that it needs.
int64_t add_to(Batch& batch, DType dtype, bool is_adam, const Update& update, int64_t first_block) {
  const int index = batch.count++;
  batch.updates[index] = update;
  batch.first_blocks[index] = first_block;
  batch.is_aligned[index] = allows_wide_access(dtype, update);
  const int64_t accesses = update.width / (batch.is_aligned[index] ? kWide : 1);
  if (is_adam || accesses == 0) {
    return ceil_div<int64_t>(update.rows * accesses, kAdamTurns * kThreads);
  }
  const auto wanted = std::min<uint64_t>(ceil_div<int64_t>(accesses, kAdagradTurns), kThreads);
  batch.lanes[index] = static_cast<int16_t>(std::bit_ceil(wanted));
  return ceil_div<int64_t>(update.rows, kThreads / batch.lanes[index]);
}

}  // namespace

void run(const Context& context, DType dtype, const Rule& rule, std::span<const Update> updates) {
  const auto [begin, update] = with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    return std::pair(cuda::handle_of<&begin_kernel<Wide<T>>>(),
                     rule.is_adam ? cuda::handle_of<&update_kernel<T, true>>()
                                  : cuda::handle_of<&update_kernel<T, false>>());
  });
  Workspace workspace(context);
  // The batches take turns at it, in the stream's order.
  void* factors = workspace.allocate(Batch::kCapacity * sizeof(Factors<double>));
  for (size_t next = 0; next < updates.size();) {
    Batch batch{.factors = factors};
    int64_t blocks = 0;
    while (next < updates.size() && batch.count < Batch::kCapacity) {
      blocks += add_to(batch, dtype, rule.is_adam, updates[next++], blocks);
    }
    cuda::launch(context, begin, {1, Batch::kCapacity}, batch, rule);
    if (blocks == 0) continue;
    cuda::launch(context, update, {blocks, kThreads, 1, kThreads / kWarpSize * int{sizeof(double)}},
                 batch);
  }
}

}  // namespace fusegrad::optimizers::gpu
