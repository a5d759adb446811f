// The one call that waits for the GPU. The tests' emulator implements it too.
#pragma once

#include <cstdint>

#include "fusegrad/context.h"

namespace fusegrad::cuda {

// Copies to the host, after all that the context's stream holds.
void download(const Context& context, void* to, const void* from, int64_t bytes);

}  // namespace fusegrad::cuda
