#include "core/cpu.h"

#include <algorithm>
#include <cstdlib>

#include "core/check.h"

namespace fusegrad {
namespace {

Isa detect_isa() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

}  // namespace

const char* name_of(Isa isa) {
  return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline";
}

Isa parse_isa(std::string_view name) {
  for (const Isa isa : {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512}) {
    if (name == name_of(isa)) return isa;
  }
  Check{"FUSEGRAD_CPU_ISA"}.fail("must be baseline, avx2 or avx512, but is ", name);
}

Isa best_isa() {
  static const Isa isa = [] {
    const char* limit = std::getenv("FUSEGRAD_CPU_ISA");
    const bool limited = limit != nullptr && *limit != '\0';
    return limited ? std::min(detect_isa(), parse_isa(limit)) : detect_isa();
  }();
  return isa;
}

}  // namespace fusegrad
