// Calls back into PyTorch, for what its stable ABI offers and for what only Python can see.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace fusegrad::bindings {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using IntList = std::vector<int64_t>;

// The stable ABI reports that a call failed, but drops the exception. So the Python layer makes
// the call again, and this throws what it caught, if anything.
void repeat(const std::string& call, const std::vector<Tensor>& tensors, int64_t bytes = 0);
[[noreturn]] void fail_as_repeated(const std::string& call, const std::vector<Tensor>& tensors);

// Calls one of PyTorch's operators, which the Python layer must know how to repeat.
template <class... Arguments>
Tensor dispatch(const char* name, const char* overload, const Arguments&... arguments) {
  std::array stack{torch::stable::detail::from(arguments)...};
  if (torch_call_dispatcher(name, overload, stack.data(), TORCH_ABI_VERSION) !=
      AOTI_TORCH_SUCCESS) {
    std::vector<Tensor> tensors;
    const auto collect = [&](const auto& argument) {
      if constexpr (requires { argument.defined(); }) tensors.push_back(argument);
      if constexpr (requires { argument->defined(); }) tensors.push_back(argument.value());
    };
    (collect(arguments), ...);
    fail_as_repeated(std::string(name) + '.' + overload, tensors);
  }
  return torch::stable::detail::to<Tensor>(stack[0]);
}

// PyTorch's settings for products on a GPU, as they are now.
struct MatmulSettings {
  // Returns bit 0 for TF32, and bit 1 for sums in float16.
  using Reader = int (*)();

  bool uses_tf32 = false;
  bool sums_in_float16 = false;

  static void read_with(Reader reader);
  static MatmulSettings current();
};

}  // namespace fusegrad::bindings
