#include "call.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <array>
#include <cmath>
#include <cstring>
#include <new>
#include <stdexcept>

#include "blas_threads.h"
#include "core/alignment.h"
#include "core/layout.h"

namespace fusegrad::bindings {
namespace {

// The Python layer draws seeds from the same range, so both give the same masks.
constexpr int64_t kSeedLimit = int64_t{1} << 62;

constexpr int kMostAllocationFailures = 4;
// A tensor for this little workspace would take longer to make than the workspace takes to use.
constexpr size_t kMostHeapBytes = 4096;
// A tensor's. MKL's rounding may depend on where an operand starts within a cache line.
constexpr std::align_val_t kHeapAlignment{64};

struct DTypeCode {
  DType dtype;
  int32_t code;
};

const auto& dtype_codes() {
  static const std::array codes{DTypeCode{DType::kBFloat16, aoti_torch_dtype_bfloat16()},
                                DTypeCode{DType::kFloat32, aoti_torch_dtype_float32()},
                                DTypeCode{DType::kFloat16, aoti_torch_dtype_float16()},
                                DTypeCode{DType::kUInt8, aoti_torch_dtype_uint8()},
                                DTypeCode{DType::kInt64, aoti_torch_dtype_int64()},
                                DTypeCode{DType::kInt32, aoti_torch_dtype_int32()},
                                DTypeCode{DType::kFloat64, aoti_torch_dtype_float64()},
                                DTypeCode{DType::kComplex64, aoti_torch_dtype_complex64()},
                                DTypeCode{DType::kComplex128, aoti_torch_dtype_complex128()}};
  return codes;
}

int32_t code_of(DType dtype) {
  for (const DTypeCode& entry : dtype_codes()) {
    if (entry.dtype == dtype) return entry.code;
  }
  throw std::logic_error("fusegrad: a dtype has no PyTorch code");
}

DType dtype_of(const Check& check, const char* name, const Tensor& tensor) {
  int32_t code = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
  for (const DTypeCode& entry : dtype_codes()) {
    if (entry.code == code) return entry.dtype;
  }
  check.fail(name, " must have a dtype that the operator supports, but is ",
             torch::headeronly::toString(tensor.scalar_type()));
}

int32_t device_type_of(const Tensor& tensor) {
  int32_t type = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  return type;
}

std::string device_name(int32_t type, int32_t index) {
  if (type == aoti_torch_device_type_cpu()) return "cpu";
  return type == aoti_torch_device_type_cuda() ? text("cuda:", index) : "another device";
}

// The elements from the first of a view that is not empty to its last.
int64_t span_of(const TensorView& view) {
  int64_t span = 1;
  for (size_t i = 0; i < view.sizes.size(); ++i) span += (view.sizes[i] - 1) * view.strides[i];
  return span;
}

// Looked up when first needed, so that one binary loads under CPU and CUDA builds of PyTorch.
void* current_stream(int32_t device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream");
    if (symbol == nullptr) throw std::runtime_error("fusegrad: this PyTorch has no CUDA streams");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device_index, &stream));
  return stream;
}

// A block this large comes fresh from the system at every allocation, and faulting it in by small
// pages takes several times as long as filling it. The advice ends when the block is freed.
void ask_for_huge_pages([[maybe_unused]] const Tensor& tensor, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kAlwaysFresh = int64_t{32} << 20;
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  if (bytes < kAlwaysFresh) return;
  auto* data = static_cast<char*>(tensor.mutable_data_ptr());
  const uintptr_t head = -address_of(data) % kHugePage;
  madvise(data + head, (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace

TorchCall::TorchCall(const char* op, const Tensor& first)
    : check_{op},
      first_(first),
      device_type_(device_type_of(first)),
      device_index_(first.get_device_index()) {
  if (device_type_ == aoti_torch_device_type_cuda()) {
    guard_.emplace(device_index_);
    context_.device = Device::kCuda;
    context_.stream = current_stream(device_index_);
  } else {
    check_(first.is_cpu(), "the tensors must be on one device, but are on several");
  }
  context_.allocate = [this](size_t bytes) -> std::shared_ptr<void> {
    if (context_.device == Device::kCpu && bytes <= kMostHeapBytes) {
      return {::operator new(bytes, kHeapAlignment),
              [](void* block) { ::operator delete(block, kHeapAlignment); }};
    }
    const auto owner =
        std::make_shared<Tensor>(empty({DType::kUInt8, {static_cast<int64_t>(bytes)}}));
    return {owner, owner->mutable_data_ptr()};
  };
  context_.parallel_for = [](int64_t tasks, const TaskRange& run) {
    torch::stable::parallel_for(0, tasks, 1, [&](int64_t begin, int64_t end) {
      const BlasOnOneThread alone;
      run(begin, end);
    });
  };
}

TensorView TorchCall::layout_of(const char* name, const Tensor& tensor, bool has_bools) const {
  const int32_t type = device_type_of(tensor);
  const int32_t index = tensor.get_device_index();
  if (type != device_type_ || (context_.device == Device::kCuda && index != device_index_)) {
    check_.fail(name, " must be on ", device_name(device_type_, device_index_), ", but is on ",
                device_name(type, index));
  }
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  TensorView layout{
      nullptr,
      {has_bools ? DType::kUInt8 : dtype_of(check_, name, tensor), {sizes.begin(), sizes.end()}},
      {strides.begin(), strides.end()}};
  // A storage can be resized under its tensors, as FSDP does to free a parameter.
  int64_t offset = 0;
  int64_t held = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor.get(), &offset));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &held));
  const int64_t needed =
      layout.numel() > 0 ? (offset + span_of(layout)) * size_of(layout.dtype) : 0;
  check_(held >= needed, name, " must have a storage of at least ", needed, " bytes, but has ",
         held);
  return layout;
}

TensorView TorchCall::view(const char* name, const Tensor& tensor) const {
  TensorView result = layout_of(name, tensor);
  result.data = tensor.const_data_ptr();
  if (context_.device == Device::kCpu && result.numel() > 0 &&
      !is_aligned(result.data, size_of(result.dtype))) {
    result.data = aligned_copy(result);
  }
  return result;
}

// A checkpoint that is mapped into memory may start a tensor at any byte.
const void* TorchCall::aligned_copy(const TensorView& view) const {
  const int64_t span = span_of(view);
  void* data = aligned_copies_.emplace_back(empty({view.dtype, {span}})).mutable_data_ptr();
  return std::memcpy(data, view.data, span * size_of(view.dtype));
}

OptionalView TorchCall::view(const char* name, const OptionalTensor& tensor) const {
  return tensor && tensor->defined() ? OptionalView(view(name, *tensor)) : std::nullopt;
}

OptionalView TorchCall::view_of_bools(const char* name, const OptionalTensor& tensor) const {
  if (!tensor || !tensor->defined()) return std::nullopt;
  if (tensor->scalar_type() != torch::headeronly::ScalarType::Bool) {
    check_.fail(name, " must be bool, but is ", dtype_of(check_, name, *tensor));
  }
  TensorView result = layout_of(name, *tensor, true);
  result.data = tensor->const_data_ptr();
  return result;
}

Tensor TorchCall::borrow(const TensorView& view) const {
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_create_tensor_from_blob(const_cast<void*>(view.data), std::ssize(view.sizes),
                                         view.sizes.data(), view.strides.data(), 0,
                                         code_of(view.dtype), device_type_, device_index_,
                                         &handle) != AOTI_TORCH_SUCCESS) {
    fail_as_repeated("borrow", {first_});
  }
  return Tensor(handle);
}

Tensor TorchCall::empty(const TensorSpec& spec) const {
  return empty(spec, contiguous_strides(spec.sizes));
}

Tensor TorchCall::empty(const TensorSpec& spec, const Dims& strides) const {
  AtenTensorHandle handle = nullptr;
  // Memory may have been freed by the time of the repeat, and the allocation is then tried again.
  for (int failures = 1; aoti_torch_empty_strided(std::ssize(spec.sizes), spec.sizes.data(),
                                                  strides.data(), code_of(spec.dtype), device_type_,
                                                  device_index_, &handle) != AOTI_TORCH_SUCCESS;
       ++failures) {
    // In floating point, since a size that overflows is one reason to fail.
    double bytes = size_of(spec.dtype);
    for (const int64_t size : spec.sizes) bytes *= static_cast<double>(size);
    repeat("allocate", {first_}, static_cast<int64_t>(std::fmin(bytes, 0x1p62)));
    if (failures == kMostAllocationFailures) {
      throw std::runtime_error(
          text("fusegrad: PyTorch cannot allocate a tensor of shape ", spec.sizes));
    }
  }
  Tensor tensor(handle);
  if (context_.device == Device::kCpu) ask_for_huge_pages(tensor, size_in_bytes(spec));
  return tensor;
}

Output TorchCall::output(const TensorSpec& spec) const {
  return output(spec, contiguous_strides(spec.sizes));
}

Output TorchCall::output(const TensorSpec& spec, Dims strides) const {
  const Tensor tensor = empty(spec, strides);
  return {tensor, {tensor.mutable_data_ptr(), spec, std::move(strides)}};
}

Output TorchCall::output_into(const char* name, const Tensor& tensor) const {
  const TensorView layout = layout_of(name, tensor);
  return {tensor, {tensor.mutable_data_ptr(), layout, layout.strides}};
}

OptionalResult TorchCall::output_if(bool wanted, const TensorSpec& spec) const {
  if (!wanted) return {empty({spec.dtype, {0}}), std::nullopt};
  Output result = output(spec);
  return {std::move(result.tensor), std::move(result.view)};
}

OptionalResult TorchCall::parameter_gradient(bool wanted, const OptionalView& parameter, DType like,
                                             bool own_dtype) const {
  if (!parameter) return output_if(false, {accumulation_dtype(like), {}});
  return output_if(wanted,
                   {own_dtype ? parameter->dtype : accumulation_dtype(like), parameter->sizes});
}

Seed TorchCall::seed(const OptionalTensor& given, double dropout_ratio) {
  if (given && given->defined()) {
    check_(given->numel() == 1, "seed must have one element, but has ", given->numel());
    check_.dtype("seed", {dtype_of(check_, "seed", *given)}, DType::kInt64, DType::kInt64);
    if (given->is_cpu()) {
      const TorchCall on_cpu(check_.op, *given);
      return {.value = *static_cast<const int64_t*>(on_cpu.view("seed", *given).data)};
    }
    return {.pointer = static_cast<const int64_t*>(view("seed", *given).data)};
  }
  if (dropout_ratio == 0) return {};

  drawn_seed_ = dispatch("aten::random_", "from", empty({DType::kInt64, {1}}), int64_t{0},
                         std::optional(kSeedLimit), std::nullopt);
  return {.pointer = static_cast<const int64_t*>(drawn_seed_->const_data_ptr())};
}

Tensor TorchCall::drawn_seed() const {
  return drawn_seed_ ? *drawn_seed_ : empty({DType::kInt64, {0}});
}

}  // namespace fusegrad::bindings
