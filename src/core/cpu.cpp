#include "core/cpu.h"

#include <algorithm>
#include <cstdlib>

#ifdef __x86_64__
#include <cpuid.h>
#endif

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

bool cpu_lacks_multiply([[maybe_unused]] DType dtype) {
#ifdef __x86_64__
  // Older compilers have no name for these features. Asking is slow in a virtual machine.
  const auto feature = [](unsigned subleaf, int word, int bit) {
    unsigned words[4]{};
    __get_cpuid_count(7, subleaf, &words[0], &words[1], &words[2], &words[3]);
    return best_isa() == Isa::kAvx512 && (words[word] >> bit & 1) != 0;
  };
  static const bool has_avx512_bf16 = feature(1, 0, 5);
  static const bool has_avx512_fp16 = feature(0, 3, 23);
  if (dtype == DType::kBFloat16) return !has_avx512_bf16;
  if (dtype == DType::kFloat16) return !has_avx512_fp16;
#endif
  return false;
}

}  // namespace fusegrad
