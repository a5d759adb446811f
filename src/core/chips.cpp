#include "core/chips.h"

#include <algorithm>

#include "core/check.h"

namespace fusegrad {
namespace {

// An A40's 696 GB/s.
constexpr double kModestMemoryRate = 696e3 / 84;

// Leaves out all that came with sm_90.
GpuProfile before_hopper(const GpuProfile& real, int multiprocessors, int shared_kibibytes,
                         int64_t l2_mebibytes) {
  const int shared_bytes = std::min(real.shared_bytes_per_block, shared_kibibytes * 1024);
  return {.multiprocessors = std::min(real.multiprocessors, multiprocessors),
          .shared_bytes_per_multiprocessor = shared_bytes + kReservedSharedBytes,
          .shared_bytes_per_block = shared_bytes,
          .l2_bytes = std::min(real.l2_bytes, l2_mebibytes << 20)};
}

}  // namespace

Chip chip_for(int capability, double peak_memory_rate) {
  // Halfway between their published 3.35 and 4.8 TB/s.
  constexpr double kSlowestH200 = 4.1e6 / 132;
  if (capability == 90) return peak_memory_rate < kSlowestH200 ? kH100 : kH200;
  if (capability == 80) return kA100;
  // A GPU that shares the host's memory may report no rate.
  return general_chip(peak_memory_rate > 0 ? peak_memory_rate : kModestMemoryRate);
}

Imitation imitate(std::string_view name, GpuProfile real) {
  if (name == kH100.name) return {kH100, real};
  if (name == kH200.name) return {kH200, real};
  if (name == kA100.name) return {kA100, before_hopper(real, 108, 163, 40)};
  const Chip general = general_chip(kModestMemoryRate);
  const Check check{"FUSEGRAD_PLAN_FOR"};
  check(name == general.name, "the chip must be h100, h200, a100 or general, but is ", name);
  return {general, before_hopper(real, 84, 99, 6)};
}

}  // namespace fusegrad
