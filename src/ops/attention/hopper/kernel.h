// The sweep on Hopper. A block stays on its multiprocessor and takes one task after another. Its
// last warpgroup loads, and each of the others has the tensor cores while its fellow takes SiLU.
#pragma once

#include "ops/attention/hopper/loader.h"
#include "ops/attention/hopper/walk.h"

namespace fusegrad::attention::hopper {

template <class T, Variant kVariant>
FUSEGRAD_DEVICE void walk_tasks(const Arguments& arguments, int warp) {
  const Plan& plan = arguments.plan;
  Reader<T, kVariant> reader{plan, Pipeline<T, kVariant>(plan), warp};
  Control& control = reader.pipeline.control();
  Turn owning;
  for (int count = 0;; ++count, owning.advance(plan.own_stages)) {
    control.own.await(owning);
    const int slot = count & (Control::kBriefings - 1);
    const Briefing& task = control.briefings[slot];
    const int part = uniform(task.part);
    if (part == Briefing::kNoTask) return;
    const Sweep& sweep = arguments.sweeps[kVariant.differentiates ? part : 0];
    if (uniform(task.sequence.length - task.firsts[reader.group()]) <= 0) {
      control.own.release(owning);
      reader.skip_rest_of_task();
    } else if (kVariant.takes_both_sums() && sweep.sums_values()) {
      Walk<T, kVariant, kVariant.takes_both_sums()>(arguments, reader, slot, sweep, owning).run();
    } else {
      Walk<T, kVariant, !kVariant.differentiates>(arguments, reader, slot, sweep, owning).run();
    }
  }
}

// The loader's three idle warps do this.
template <class T>
FUSEGRAD_DEVICE void zero_spare_rows(const Arguments& arguments, int warp) {
  FUSEGRAD_NO_UNROLL
  for (int part = 0; part < arguments.schedule.parts; ++part) {
    gpu::zero_spare_rows<T>(arguments.problem, arguments.sweeps[part].sums,
                            3 * cuda::block_index() + warp, 3 * arguments.blocks);
  }
}

template <class T, int kWidth, bool kReadsPairs, bool kDifferentiates>
FUSEGRAD_KERNEL_FOR((kMostGroups + 1) * cuda::kWarpgroupThreads,
                    (Variant{kWidth, kReadsPairs, kDifferentiates}.blocks_per_multiprocessor()))
sweep_kernel(FUSEGRAD_CONSTANT Arguments arguments) {
  constexpr Variant kVariant{kWidth, kReadsPairs, kDifferentiates};
  // Three warpgroups start with 168 each, or with 80.
  constexpr bool kIsAlone = kVariant.blocks_per_multiprocessor() == 1;
  constexpr int kLoaderRegisters = !kIsAlone ? 32 : kReadsPairs ? 56 : 40;
  constexpr int kWalkerRegisters = (3 * (kIsAlone ? 168 : 80) - kLoaderRegisters) / 2;
  const Plan& plan = arguments.plan;
  const Pipeline<T, kVariant> pipeline(plan);
  const int warp = uniform(cuda::thread_x() / kWarpSize);
  pipeline.control().open(warp, 4 * plan.groups);
  if (warp == 4 * plan.groups + 1 && cuda::elect_one()) {
    cuda::prefetch_map(arguments.sides[0].scoring);
    if (kDifferentiates) cuda::prefetch_map(arguments.sides[0].values);
    cuda::prefetch_map(arguments.sides[1].scoring);
    cuda::prefetch_map(arguments.sides[1].values);
  }
  // The kernel before this one is the call's own, and admitted it only after all others had ended.
  // Of its results, the first task needs only the tables.
  if constexpr (kReadsPairs) cuda::await_earlier_kernels();
  cuda::admit_next_kernel();
  if constexpr (kReadsPairs) pipeline.buckets().fill(arguments.problem.bias.buckets);
  cuda::sync_block();
  if (warp < 4 * plan.groups) {
    cuda::claim_registers<kWalkerRegisters>();
    walk_tasks<T, kVariant>(arguments, warp);
  } else {
    cuda::yield_registers<kLoaderRegisters>();
    warp % 4 > 0 ? zero_spare_rows<T>(arguments, warp % 4 - 1)
                 : Loader<T, kVariant>(arguments).run();
  }
  cuda::await_earlier_kernels();
}

template <class T, int kWidth, bool kReadsPairs>
cuda::Kernel kernel_of(const Variant& variant) {
  return variant.differentiates ? cuda::handle_of<&sweep_kernel<T, kWidth, kReadsPairs, true>>()
                                : cuda::handle_of<&sweep_kernel<T, kWidth, kReadsPairs, false>>();
}

}  // namespace fusegrad::attention::hopper
