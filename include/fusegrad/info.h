// What this build holds and what it will use on this machine.
#pragma once

#include <string>

namespace fusegrad {

struct BuildInfo {
  std::string version;
  std::string compiler;
  // The instruction sets that CPU kernels were built for, and the one in use.
  std::string cpu_instruction_sets;
  std::string cpu_instruction_set;
  // Both are empty in a build without CUDA.
  std::string cuda_version;
  std::string cuda_architectures;
};

BuildInfo build_info();

// Empty if CUDA kernels can run on the current device; otherwise the reason that they cannot.
std::string cuda_obstacle();

}  // namespace fusegrad
