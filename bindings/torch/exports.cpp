// What the Python layer reaches through ctypes. A returned string lasts until the thread's next
// call here.
#include <exception>
#include <string>

#include "core/check.h"
#include "core/choices.h"
#include "fusegrad/info.h"

#define FUSEGRAD_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

template <class Produce>
const char* answer(Produce produce) {
  thread_local std::string held;
  try {
    held = produce();
  } catch (const std::exception& error) {
    held = std::string("error\t") + error.what();
  }
  return held.c_str();
}

}  // namespace

// Lines of a name, a tab and a value.
FUSEGRAD_EXPORT const char* fusegrad_build_info() {
  return answer([] {
    const fusegrad::BuildInfo info = fusegrad::build_info();
    return fusegrad::text("version\t", info.version, "\ncompiler\t", info.compiler,
                          "\ncpu_instruction_sets\t", info.cpu_instruction_sets,
                          "\ncpu_instruction_set\t", info.cpu_instruction_set, "\ncuda_version\t",
                          info.cuda_version, "\ncuda_architectures\t", info.cuda_architectures);
  });
}

FUSEGRAD_EXPORT const char* fusegrad_cuda_obstacle() { return answer(fusegrad::cuda_obstacle); }

FUSEGRAD_EXPORT const char* fusegrad_prefer_plan(const char* words) {
  return answer([&] {
    fusegrad::set_choices(fusegrad::Choices(words));
    return "";
  });
}
