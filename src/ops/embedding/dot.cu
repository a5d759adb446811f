// The GPU passes that take dot products with a table's rows.
#include <algorithm>

#include "core/cuda/reduce.h"
#include "core/cuda/run.h"
#include "ops/embedding/load_ids.h"
#include "ops/embedding/passes.h"

namespace fusegrad::embedding::gpu {
namespace {

constexpr int kThreads = 256;
// A team takes this many of a query's ids, which share its loads of the query.
constexpr int kIds = 4;
// Steps along the rows that are in flight.
constexpr int kSteps = 2;

template <class T, int kAccess>
FUSEGRAD_KERNEL_FOR(kThreads, sizeof(T) == 8 ? 2 : 3)
dot_kernel(FUSEGRAD_CONSTANT Dot pass) {
  using Real = Wide<T>;
  using Run = cuda::Run<T, kAccess>;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t team = int64_t{cuda::block_index()} * cuda::threads_y() + cuda::thread_y();
  const auto teams_per_query = ceil_div<int64_t>(pass.group, kIds);
  const int64_t query_index = team / teams_per_query;
  const int64_t first = query_index * pass.group + (team - query_index * teams_per_query) * kIds;
  const int64_t end = lesser((query_index + 1) * pass.group, pass.ids.count);
  int64_t ids[kIds];
  load_ids(pass.ids, end, ids, [&](int i) { return first + i; });
  const bool starts_with_gap = pass.ids.is_gap(ids[0]);
  const bool has_own_row = starts_with_gap && ids[0] == kOwnRow;
  const int64_t width = starts_with_gap && !has_own_row ? 0 : pass.width;
  check_ids(pass.ids, ids, 0);

  const int lane_column = cuda::thread_x() * kAccess;
  const T* query = pass.queries.at<T>(first < end ? query_index : 0) + lane_column;
  const T* rows[kIds];
  for (int i = 0; i < kIds; ++i) rows[i] = pass.table.at<T>(ids[i]) + lane_column;
  if (has_own_row) rows[0] = pass.own_rows.at<T>(query_index) + lane_column;
  const int64_t position = first + cuda::thread_x();
  const bool records = cuda::thread_x() < kIds && position < end;
  const int stride = cuda::threads_x() * kAccess;
  Real dots[kIds]{};
  Real squares[kIds]{};
  for (int64_t left = width - lane_column; left > 0; left -= kSteps * stride) {
    Run of_query[kSteps]{};
    Run of_rows[kSteps][kIds]{};
    FUSEGRAD_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step * stride >= left) continue;
      const auto next = [&](const T*& from) {
        const Run run = Run::load(from);
        from = cuda::advance(from, stride * int64_t{sizeof(T)});
        return run;
      };
      of_query[step] = next(query);
      for (int i = 0; i < kIds; ++i) of_rows[step][i] = next(rows[i]);
    }
    FUSEGRAD_UNROLL
    for (int i = 0; i < kIds; ++i) {
      // Sums of their own keep the running ones short.
      Real dot = 0;
      Real square = 0;
      FUSEGRAD_UNROLL
      for (int k = 0; k < kSteps * kAccess; ++k) {
        const Real value = of_rows[k / kAccess][i][k % kAccess];
        dot = std::fma(value, of_query[k / kAccess][k % kAccess], dot);
        square = std::fma(value, value, square);
      }
      dots[i] += dot;
      squares[i] += square;
    }
  }

  const Real dot = cuda::sum_four_across(dots);
  const Real square = pass.scales != nullptr ? cuda::sum_four_across(squares) : 0;
  if (records) pass.record(position, pass.scaled<T>(position, Products<Real>{dot, square}));
}

template <class T, int kAccess>
FUSEGRAD_KERNEL(kThreads)
unnormalize_kernel(FUSEGRAD_CONSTANT Unnormalize pass) {
  using Real = Wide<T>;
  using Run = cuda::Run<T, kAccess>;
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const int64_t row = int64_t{cuda::block_index()} * cuda::threads_y() + cuda::thread_y();
  const int64_t width = row < pass.rows && pass.has_sum(row) ? pass.width : 0;
  const int64_t id = width > 0 ? pass.id_of(row) : 0;
  const auto for_each_run = [&](auto visit) {
    const Real* sums = static_cast<const Real*>(pass.sums.data) + row * width;
    FUSEGRAD_UNROLL_BY(2)
    for (int64_t at = cuda::thread_x() * kAccess; at < width; at += cuda::threads_x() * kAccess) {
      visit(at, Run::load(pass.table.at<T>(id) + at), cuda::Run<Real, kAccess>::load(sums + at));
    }
  };
  // The sums may be overwritten, so no thread could go back to them for a row that overflows.
  Products<Real> plain;
  Products<Real> shrunk{.scale = kShrink<Real>};
  for_each_run([&](int64_t /*at*/, const auto& values, const auto& sums) {
    const auto add_to = [&](Products<Real>& products) {
      for (int i = 0; i < kAccess; ++i) {
        const Real value = values[i] * products.scale;
        products.dot = std::fma(value, sums[i], products.dot);
        products.squares = std::fma(value, value, products.squares);
      }
    };
    add_to(plain);
    add_to(shrunk);
  });
  plain.squares = cuda::sum_across(plain.squares);
  const bool overflows = plain.squares > kLargest<Real>;
  shrunk.squares = cuda::sum_across(shrunk.squares);
  Products<Real> products = overflows ? shrunk : plain;
  products.dot = cuda::sum_across(products.dot);
  const auto projection = pass.projection(products);
  for_each_run([&](int64_t at, const auto& values, const auto& sums) {
    Real gradient[kAccess];
    for (int i = 0; i < kAccess; ++i) {
      gradient[i] = std::fma(-projection.along, values[i], sums[i]) * projection.scale;
    }
    Run::rounded(gradient).store(static_cast<T*>(pass.d_table) + row * width + at);
  });
}

}  // namespace

void run(const Context& context, DType dtype, const Dot& pass) {
  // Narrow teams need few shuffles, and eight lanes read a whole cache line. A lane takes at most
  // 16 steps, if a block can span the row so.
  const int64_t steps = pass.width / pass.access;
  const int64_t lanes = steps <= 2 * kIds ? kIds : std::max<int64_t>(8, steps / 16);
  const int64_t teams = pass.ids.count / pass.group * ceil_div<int64_t>(pass.group, kIds);
  const cuda::Kernel kernel = cuda::with_run_type(dtype, pass.access, [](auto zero, auto access) {
    return cuda::handle_of<&dot_kernel<decltype(zero), decltype(access)::value>>();
  });
  cuda::launch(context, kernel, cuda::launch_of_teams(teams, lanes, kThreads), pass);
}

void run(const Context& context, DType dtype, const Unnormalize& pass) {
  const cuda::Kernel kernel = cuda::with_run_type(dtype, pass.access, [](auto zero, auto access) {
    return cuda::handle_of<&unnormalize_kernel<decltype(zero), decltype(access)::value>>();
  });
  cuda::launch(context, kernel,
               cuda::launch_of_teams(pass.rows, pass.width / pass.access / 4, kThreads), pass);
}

}  // namespace fusegrad::embedding::gpu
