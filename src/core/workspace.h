// Scratch memory that lives as long as one call.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "fusegrad/context.h"

namespace fusegrad {

class Workspace {
 public:
  // Throws if this build cannot run on the context's device.
  explicit Workspace(const Context& context);

  // Uninitialised and aligned to 16 bytes.
  void* allocate(int64_t bytes);

 private:
  const Context& context_;
  std::vector<std::shared_ptr<void>> blocks_;
};

}  // namespace fusegrad
