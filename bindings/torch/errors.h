// Tells the Python layer which errors are about an argument, and of what kind.
//
// The class in which a C++ exception reaches Python varies with PyTorch's version.
#pragma once

#include <torch/csrc/stable/library.h>

#include <stdexcept>
#include <string>

#include "core/check.h"

namespace fusegrad::bindings {

// The thread's latest: "index" or "value", a tab, and the message.
inline thread_local std::string latest_argument_error;

template <auto kBoxedKernel>
void noting_argument_errors(StableIValue* stack, uint64_t arguments, uint64_t outputs) {
  try {
    kBoxedKernel(stack, arguments, outputs);
  } catch (const std::invalid_argument& error) {
    const bool is_index = dynamic_cast<const IndexError*>(&error) != nullptr;
    latest_argument_error = text(is_index ? "index" : "value", '\t', error.what());
    throw;
  }
}

}  // namespace fusegrad::bindings
