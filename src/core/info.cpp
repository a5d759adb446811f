#include "fusegrad/info.h"

#include "core/compiler.h"
#include "core/cpu.h"
#include "core/cuda/runtime.h"

namespace fusegrad {

BuildInfo build_info() {
  return {
      .version = FUSEGRAD_VERSION,
      .compiler = FUSEGRAD_COMPILER,
      .cpu_instruction_sets = kBestBuiltIsa == Isa::kAvx512 ? "baseline avx2 avx512" : "baseline",
      .cpu_instruction_set = name_of(best_isa()),
      .cuda_version = FUSEGRAD_CUDA_VERSION,
      .cuda_architectures = FUSEGRAD_CUDA_ARCHITECTURES};
}

std::string cuda_obstacle() {
  if constexpr (kCudaBuilt) {
    return cuda::obstacle();
  } else {
    return "this build of fusegrad has no CUDA kernels. When it was built: " FUSEGRAD_WHY_NO_CUDA;
  }
}

}  // namespace fusegrad
