#include "core/workspace.h"

#include <stdexcept>

#include "core/compiler.h"
#include "core/cuda/runtime.h"
#include "fusegrad/info.h"

namespace fusegrad {
namespace {

std::shared_ptr<void> allocate_by_default(const Context& context, size_t bytes) {
  if constexpr (kCudaBuilt) {
    if (context.device == Device::kCuda) return cuda::allocate(context, bytes);
  }
  return {::operator new(bytes), [](void* block) { ::operator delete(block); }};
}

}  // namespace

Workspace::Workspace(const Context& context) : context_(context) {
  if (!kCudaBuilt && context.device == Device::kCuda) throw std::runtime_error(cuda_obstacle());
}

void* Workspace::allocate(int64_t bytes) {
  if (bytes == 0) return nullptr;
  const auto size = static_cast<size_t>(bytes);
  blocks_.push_back(context_.allocate ? context_.allocate(size)
                                      : allocate_by_default(context_, size));
  if (!blocks_.back()) throw std::bad_alloc();
  return blocks_.back().get();
}

}  // namespace fusegrad
