#include "core/choices.h"
#include "core/cuda/run.h"
#include "core/cuda/runtime.h"
#include "core/long_divisor.h"
#include "ops/rope/pass.h"

namespace fusegrad::rope {
namespace {

constexpr int kMostThreads = 256;
constexpr int kUsualThreads = 128;

// A thread has two runs of channels, in a group of heads at one token. Threads are counted by
// lane, then group, position and sequence, so neighbours share their tables in the cache.
struct Grid {
  LongDivisor lanes;
  LongDivisor groups;
  LongDivisor positions;
  int64_t query_groups;
  // Later lanes copy the channels that do not turn.
  int64_t turning_lanes;
};

template <class To, class From, int kAccess>
FUSEGRAD_DEVICE cuda::Run<To, kAccess> converted(const cuda::Run<From, kAccess>& run) {
  if constexpr (std::is_same_v<To, From>) {
    return run;
  } else {
    Wide<To> values[kAccess];
    FUSEGRAD_UNROLL
    for (int i = 0; i < kAccess; ++i) values[i] = run[i];
    return cuda::Run<To, kAccess>::rounded(values);
  }
}

// The tables stay in registers for `kDepth` heads, whose loads all start before any is used.
template <class In, class Table, class Out, int kAccess, int kDepth>
FUSEGRAD_KERNEL(kMostThreads)
turn_kernel(FUSEGRAD_CONSTANT Pass pass, FUSEGRAD_CONSTANT Grid grid) {
  using Real = Wide<In>;
  using InRun = cuda::Run<In, kAccess>;
  using TableRun = cuda::Run<Table, kAccess>;
  using OutRun = cuda::Run<Out, kAccess>;
  const auto [group_of_all, lane] =
      grid.lanes.split(int64_t{cuda::block_index()} * cuda::threads_x() + cuda::thread_x());
  const auto [token, group] = grid.groups.split(group_of_all);
  const auto [batch, position] = grid.positions.split(token);
  const bool is_key = group >= grid.query_groups;
  const Heads& heads = pass.heads[is_key ? 1 : 0];
  const int64_t first = (group - (is_key ? grid.query_groups : 0)) * kDepth;
  const auto count = static_cast<int>(lesser<int64_t>(heads.count - first, kDepth));
  const bool turns = lane < grid.turning_lanes;
  const int64_t low = lane * kAccess * (turns ? 1 : 2);
  const int64_t high = low + (turns ? pass.half : kAccess);
  const bool has_high = high < pass.channels;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  if (batch >= pass.batch) return;

  Pair<InRun> x[kDepth]{};
  const In* in = heads.in.at<In>(batch, first, position);
  FUSEGRAD_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    if (i < count) x[i].low = InRun::load(in + i * heads.in.head_stride + low);
    if (i < count && has_high) x[i].high = InRun::load(in + i * heads.in.head_stride + high);
  }
  Out* out = heads.out.at<Out>(batch, first, position);
  // With the sum in plain sight, nvcc splits each store into single words.
  const auto to = [&](int head, int64_t channel) {
    return cuda::advance(out, (head * heads.out.head_stride + channel) * int64_t{sizeof(Out)});
  };
  if (!turns) {
    FUSEGRAD_UNROLL
    for (int i = 0; i < kDepth; ++i) {
      if (i < count) converted<Out>(x[i].low).store(to(i, low));
      if (i < count && has_high) converted<Out>(x[i].high).store(to(i, high));
    }
    return;
  }
  const Table* of_cos = pass.cos.at<Table>(batch, 0, position);
  const Table* of_sin = pass.sin.at<Table>(batch, 0, position);
  const Pair<TableRun> cos{TableRun::load(of_cos + low), TableRun::load(of_cos + high)};
  const Pair<TableRun> sin{TableRun::load(of_sin + (pass.transposed ? high : low)),
                           TableRun::load(of_sin + (pass.transposed ? low : high))};
  const Real sign = pass.transposed ? -1 : 1;
  FUSEGRAD_UNROLL
  for (int i = 0; i < kDepth; ++i) {
    if (i >= count) break;
    Real lows[kAccess], highs[kAccess];
    FUSEGRAD_UNROLL
    for (int j = 0; j < kAccess; ++j) {
      const auto turned = turn<Real>({x[i].low[j], x[i].high[j]}, {cos.low[j], cos.high[j]},
                                     {sin.low[j], sin.high[j]}, sign);
      lows[j] = turned.low;
      highs[j] = turned.high;
    }
    OutRun::rounded(lows).store(to(i, low));
    OutRun::rounded(highs).store(to(i, high));
  }
}

template <class Real>
FUSEGRAD_KERNEL(kMostThreads)
sum_kernel(FUSEGRAD_CONSTANT Pass pass) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t pair = int64_t{cuda::block_index()} * cuda::threads_x() + cuda::thread_x();
  const int64_t token = pair / pass.half;
  if (token >= pass.tables * pass.length) return;
  sum_table_gradients<Real>(
      pass, token / pass.length, token % pass.length, pair % pass.half,
      [](DType dtype, const void* data, int64_t at) { return load_as<Real>(dtype, data, at); },
      [](DType dtype, void* data, int64_t at, Real value) { store_as(dtype, data, at, value); });
}

bool allows_access(const Pass& pass, int access) {
  const auto is_aligned = [&](const Strided& each, DType dtype) {
    const int64_t strides = each.batch_stride | each.head_stride | each.position_stride;
    const int64_t bits = reinterpret_cast<int64_t>(each.data) | strides * size_of(dtype);
    return bits % lesser(access * size_of(dtype), 16) == 0;
  };
  bool allows = (pass.half | pass.channels) % access == 0;
  for (const Heads& heads : pass.heads) {
    allows &= is_aligned(heads.in, pass.in_dtype) && is_aligned(heads.out, pass.out_dtype);
  }
  return allows && is_aligned(pass.cos, pass.table_dtype) && is_aligned(pass.sin, pass.table_dtype);
}

template <class In, class Table, class Out, int kAccess, int kDepth>
void launch(const Context& context, const Pass& pass, int threads) {
  const auto lanes = ceil_div<int64_t>(pass.channels / kAccess, 2);
  const auto query_groups = ceil_div<int64_t>(pass.heads[0].count, kDepth);
  const int64_t groups = query_groups + ceil_div<int64_t>(pass.heads[1].count, kDepth);
  const auto blocks = ceil_div<int64_t>(pass.batch * pass.length * groups * lanes, threads);
  const int64_t end = blocks * threads;
  const Grid grid{
      {lanes, end}, {groups, end}, {pass.length, end}, query_groups, pass.half / kAccess};
  cuda::launch(context, cuda::handle_of<&turn_kernel<In, Table, Out, kAccess, kDepth>>(),
               {blocks, threads}, pass, grid);
}

}  // namespace

void turn_on_gpu(const Context& context, const Pass& pass) {
  const Choices chosen = choices();
  const int most = chosen.number("access").value_or(16);
  const int threads = lesser(chosen.number("threads").value_or(kUsualThreads), kMostThreads);
  with_types(pass, [&]<class In, class Table, class Out>(In /*in*/, Table /*table*/, Out /*out*/) {
    // Two accesses for one run would each touch half of every sector.
    constexpr int kWidest = 16 / greater(sizeof(In), sizeof(Out));
    if constexpr (sizeof(In) < 8) {
      if (most >= kWidest && allows_access(pass, kWidest)) {
        const bool is_deep = chosen.number("packs").value_or(4) > 2;
        return is_deep ? launch<In, Table, Out, kWidest, 4>(context, pass, threads)
                       : launch<In, Table, Out, kWidest, 2>(context, pass, threads);
      }
      if (most >= 2 && allows_access(pass, 2)) {
        return launch<In, Table, Out, 2, 8>(context, pass, threads);
      }
    }
    launch<In, Table, Out, 1, 8>(context, pass, threads);
  });
}

void sum_on_gpu(const Context& context, const Pass& pass) {
  const cuda::Kernel kernel = pass.table_dtype == DType::kFloat64
                                  ? cuda::handle_of<&sum_kernel<double>>()
                                  : cuda::handle_of<&sum_kernel<float>>();
  const auto blocks = ceil_div<int64_t>(pass.tables * pass.length * pass.half, kUsualThreads);
  cuda::launch(context, kernel, {blocks, kUsualThreads}, pass);
}

}  // namespace fusegrad::rope
