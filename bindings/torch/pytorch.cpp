#include "pytorch.h"

#include <stdexcept>

namespace fusegrad::bindings {
namespace {

MatmulSettings::Reader settings_reader = nullptr;

}  // namespace

void repeat(const std::string& call, const std::vector<Tensor>& tensors, int64_t bytes) {
  using torch::stable::detail::from;
  std::array stack{from(call), from(tensors), from(bytes)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("fusegrad::_repeat_failed_call", "", stack.data(), TORCH_ABI_VERSION));
  const auto message = torch::stable::detail::to<std::string>(stack[0]);
  if (!message.empty()) throw std::runtime_error(message);
}

void fail_as_repeated(const std::string& call, const std::vector<Tensor>& tensors) {
  repeat(call, tensors);
  throw std::runtime_error("fusegrad: PyTorch's " + call + " failed, but not when it was repeated");
}

void MatmulSettings::read_with(Reader reader) { settings_reader = reader; }

MatmulSettings MatmulSettings::current() {
  const int bits = settings_reader != nullptr ? settings_reader() : 0;
  return {.uses_tf32 = (bits & 1) != 0, .sums_in_float16 = (bits & 2) != 0};
}

}  // namespace fusegrad::bindings
