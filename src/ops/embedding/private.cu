// A tiny table's gradient on the GPU. Each thread has one column of the whole table to itself in
// shared memory, so it needs no sort and no atomics, and equal ids never contend.
#include "core/cuda/run.h"
#include "ops/embedding/load_ids.h"
#include "ops/embedding/passes.h"

namespace fusegrad::embedding::gpu {
namespace {

constexpr int kMaxThreads = 128;
// Shared memory admits few threads, so each must have many loads in flight.
constexpr int kBatch = 16;

template <class T>
FUSEGRAD_KERNEL(kMaxThreads)
private_kernel(FUSEGRAD_CONSTANT SumPrivately pass) {
  using Real = Wide<T>;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int threads = cuda::threads_x();
  const auto rows = static_cast<int>(pass.ids.limit);
  // [rows, threads], which gives each lane its own bank.
  auto* cells = reinterpret_cast<Real*>(cuda::shared_memory());
  Real* mine = cells + cuda::thread_x();
  for (int row = 0; row < rows; ++row) mine[row * threads] = 0;

  const int teams = threads / pass.width;
  const int team = cuda::thread_x() / pass.width;
  const int column = cuda::thread_x() % pass.width;
  const int64_t begin = cuda::block_index() * pass.ids_per_block;
  const int64_t end = team < teams ? lesser(begin + pass.ids_per_block, pass.ids.count) : 0;
  for (int64_t first = begin + team; first < end; first += kBatch * teams) {
    const auto position = [&](int i) { return first + i * teams; };
    cuda::Run<T, 1> values[kBatch]{};
    FUSEGRAD_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (position(i) < end) values[i] = values[i].load(pass.grad.at<T>(position(i)) + column);
    }
    int64_t ids[kBatch];
    load_ids(pass.ids, end, ids, position);
    check_ids(pass.ids, ids);
    for (int i = 0; i < kBatch; ++i) mine[static_cast<int>(ids[i]) * threads] += values[i][0];
  }
  cuda::sync_block();

  const int cell_count = rows * pass.width;
  for (int cell = cuda::thread_x(); cell < cell_count; cell += threads) {
    const int row = cell / pass.width;
    const Real* terms = cells + row * threads + cell % pass.width;
    // Each row starts at another team, so that a warp reads from different banks.
    int next = row % teams;
    Real sum = 0;
    FUSEGRAD_UNROLL_BY(8)
    for (int i = 0; i < teams; ++i) {
      sum += terms[next * pass.width];
      next = next + 1 == teams ? 0 : next + 1;
    }
    static_cast<Real*>(pass.partials)[int64_t{cuda::block_index()} * cell_count + cell] =
        row == pass.skipped_id ? 0 : sum;
  }
}

}  // namespace

void run(const Context& context, DType dtype, const SumPrivately& pass) {
  with_float_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto shared_bytes = static_cast<int>(pass.ids.limit * pass.threads * sizeof(Wide<T>));
    cuda::launch(context, cuda::handle_of<&private_kernel<T>>(),
                 {pass.blocks(), pass.threads, 1, shared_bytes}, pass);
  });
}

}  // namespace fusegrad::embedding::gpu
