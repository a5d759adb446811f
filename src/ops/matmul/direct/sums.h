// What the rows and dots kernels share: everything but the arithmetic of one step.
#pragma once

#include <bit>
#include <cstdint>

#include "core/cuda/run.h"
#include "ops/matmul/direct/units.h"

namespace fusegrad::matmul::direct {

// Distances in bytes.
struct Hop {
  int64_t a;
  int64_t b;
};

struct Sums {
  Units units;
  const void* a;
  const void* b;
  void* c;
  DType c_dtype;
  bool stores_runs;
  // Of the unit that ends a row.
  int last_columns;
  int64_t b_column_bytes;
  int64_t c_column;
  int64_t results;

  Hop reduced;
  Hop position;
  // Between the loads of one thread's step.
  Hop load;
  int64_t positions;
  Divisor chunks;
  uint32_t steps;
  // The splits take turns at steps, so the whole grid moves through memory together.
  uint32_t step_stride;
  Divisor blocks_per_split;

  int near_bits;
  int k_bits;
  // The bits of a thread's number that differ among those who share a unit.
  int lane_mask;
};

inline void launch_sums(const Context& context, cuda::Kernel kernel, const Pass& pass,
                        const Plan& plan) {
  const Work work(pass, plan);
  const Seating& seating = plan.seating;
  const int64_t bytes = size_of(pass.dtype);
  const int64_t position = plan.form == Form::kDots ? plan.access * bytes : bytes;
  const int threads_x = kThreads / seating.step_lanes;
  const auto blocks = ceil_div<int64_t>(work.units, seating.units());
  const Sums sums{
      .units = Units::of(pass, plan.tile.columns),
      .a = pass.a,
      .b = pass.b,
      .c = pass.c,
      .c_dtype = pass.c_dtype,
      .stores_runs = stores_runs(pass, plan.tile.columns),
      .last_columns = static_cast<int>(pass.n().size - (work.row_units - 1) * plan.tile.columns),
      .b_column_bytes = pass.n().b * bytes,
      .c_column = pass.n().c,
      .results = pass.results(),
      .reduced = {pass.reduced.a * bytes, pass.reduced.b * bytes},
      .position = {pass.k.a * position, pass.k.b * position},
      .load = {pass.k.a * position * seating.k_lanes, pass.k.b * position * seating.k_lanes},
      .positions = work.positions,
      .chunks = Divisor::of(work.chunks),
      .steps = static_cast<uint32_t>(work.steps),
      .step_stride = static_cast<uint32_t>(plan.splits * seating.step_lanes),
      .blocks_per_split = Divisor::of(blocks),
      .near_bits = std::countr_zero<unsigned>(seating.near_units),
      .k_bits = std::countr_zero<unsigned>(seating.k_lanes),
      .lane_mask = (seating.k_lanes - 1) * seating.near_units + kThreads - threads_x};
  const int shared_bytes =
      seating.step_lanes > 1 ? kThreads * plan.tile.columns * (bytes == 8 ? 8 : 4) : 0;
  cuda::launch(context, kernel, {blocks * plan.splits, threads_x, seating.step_lanes, shared_bytes},
               sums);
}

// Leaves a unit's totals with the first of its lanes.
template <class Real, int kColumns>
FUSEGRAD_DEVICE void sum_over_lanes(const Sums& pass, int thread, Real (&sums)[kColumns]) {
  FUSEGRAD_NO_UNROLL
  for (int masks = pass.lane_mask % kWarpSize; masks != 0; masks &= masks - 1) {
    for (Real& sum : sums) sum += cuda::shuffle_xor(sum, masks & -masks);
  }
  if (cuda::threads_y() == 1) return;
  Real* own = reinterpret_cast<Real*>(cuda::shared_memory()) + thread;
  for (int j = 0; j < kColumns; ++j) own[j * kThreads] = sums[j];
  cuda::sync_block();
  if ((thread & pass.lane_mask) != 0) return;
  const int apart = greater(cuda::threads_x(), int{kWarpSize});
  FUSEGRAD_NO_UNROLL
  for (int other = apart; other < kThreads; other += apart) {
    for (int j = 0; j < kColumns; ++j) sums[j] += own[j * kThreads + other];
  }
}

template <class Out, int kColumns>
FUSEGRAD_DEVICE void store_unit(const Sums& pass, int64_t offset, int columns,
                                const Wide<Out> (&sums)[kColumns]) {
  Out* to = static_cast<Out*>(pass.c) + offset;
  if (pass.stores_runs) return cuda::Run<Out, kColumns>::rounded(sums).store(to);
  FUSEGRAD_UNROLL
  for (int j = 0; j < kColumns; ++j) {
    const Wide<Out> sum[]{sums[j]};
    if (j < columns) cuda::Run<Out, 1>::rounded(sum).store(to);
    to = cuda::advance(to, pass.c_column * int64_t{sizeof(Out)});
  }
}

// `add_step(a, b, loads, columns, sums)` adds the terms of up to `kDepth` loads along k. It should
// sum them apart first, which keeps the running sums short.
template <class T, int kColumns, int kDepth, class AddStep>
FUSEGRAD_DEVICE void sum_unit(const Sums& pass, AddStep add_step) {
  cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  const uint32_t split = pass.blocks_per_split.into(cuda::block_index());
  const uint32_t block = cuda::block_index() - split * pass.blocks_per_split.value;
  const int x = cuda::thread_x();
  const int k_lanes = 1 << pass.k_bits;
  const int k_lane = (x >> pass.near_bits) & (k_lanes - 1);
  const int near_mask = (1 << pass.near_bits) - 1;
  const uint32_t unit = block * (cuda::threads_x() >> pass.k_bits) +
                        (((x >> pass.k_bits) & ~near_mask) | (x & near_mask));
  const bool exists = unit < pass.units.count;
  const Place place = pass.units.locate(exists ? unit : 0);
  const int columns = place.ends_row ? pass.last_columns : kColumns;
  const T* a = cuda::advance(static_cast<const T*>(pass.a), place.a * int64_t{sizeof(T)});
  const T* b = cuda::advance(static_cast<const T*>(pass.b), place.b * int64_t{sizeof(T)});

  Wide<T> sums[kColumns]{};
  FUSEGRAD_NO_UNROLL
  for (uint32_t step = exists ? split * cuda::threads_y() + cuda::thread_y() : pass.steps;
       step < pass.steps; step += pass.step_stride) {
    const uint32_t outer = pass.chunks.into(step);
    const uint32_t chunk = step - outer * pass.chunks.value;
    const auto first =
        static_cast<int64_t>(uint64_t{chunk} * static_cast<uint32_t>(kDepth * k_lanes) + k_lane);
    const auto left = static_cast<int>(lesser<int64_t>(pass.positions - first, kDepth * kWarpSize));
    add_step(cuda::advance(a, outer * pass.reduced.a + first * pass.position.a),
             cuda::advance(b, outer * pass.reduced.b + first * pass.position.b),
             (left + k_lanes - 1) >> pass.k_bits, columns, sums);
  }

  const int thread = cuda::thread_y() * cuda::threads_x() + x;
  sum_over_lanes(pass, thread, sums);
  if (!exists || (thread & pass.lane_mask) != 0) return;
  const int64_t offset = place.c + split * pass.results;
  if constexpr (std::is_same_v<T, Float16> || std::is_same_v<T, float>) {
    if (pass.c_dtype == DType::kFloat16) return store_unit<Float16>(pass, offset, columns, sums);
  }
  if constexpr (std::is_same_v<T, BFloat16> || std::is_same_v<T, float>) {
    if (pass.c_dtype == DType::kBFloat16) return store_unit<BFloat16>(pass, offset, columns, sums);
  }
  store_unit<Wide<T>>(pass, offset, columns, sums);
}

}  // namespace fusegrad::matmul::direct
