// Between PyTorch's tensors and the C++ API, through the stable ABI alone.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <vector>

#include "core/check.h"
#include "errors.h"
#include "fusegrad/context.h"
#include "fusegrad/norm.h"
#include "fusegrad/tensor.h"
#include "pytorch.h"

namespace fusegrad::bindings {

// A tensor and the view through which an operator writes it.
struct Output {
  Tensor tensor;
  OutputView view;
};

// An output that the caller may have declined. It then has no view, and the tensor is empty.
struct OptionalResult {
  Tensor tensor;
  OptionalOutput view;
};

// One operator call: on the device of its first argument, and on that device's current stream.
// That argument must outlive it.
class TorchCall {
 public:
  TorchCall(const char* op, const Tensor& first);
  TorchCall(const TorchCall&) = delete;
  TorchCall& operator=(const TorchCall&) = delete;

  [[nodiscard]] const Check& check() const { return check_; }
  [[nodiscard]] int device_index() const { return device_index_; }
  [[nodiscard]] const Context& context() const { return context_; }

  [[nodiscard]] TensorView view(const char* name, const Tensor& tensor) const;
  [[nodiscard]] OptionalView view(const char* name, const OptionalTensor& tensor) const;
  // As uint8.
  [[nodiscard]] OptionalView view_of_bools(const char* name, const OptionalTensor& tensor) const;

  [[nodiscard]] Output output(const TensorSpec& spec) const;
  [[nodiscard]] Output output(const TensorSpec& spec, Dims strides) const;
  // For a tensor that the operator changes in place, or that the caller allocated.
  [[nodiscard]] Output output_into(const char* name, const Tensor& tensor) const;
  [[nodiscard]] OptionalResult output_if(bool wanted, const TensorSpec& spec) const;
  // Of the accumulation type for `like`, or with `own_dtype` of the parameter's.
  [[nodiscard]] OptionalResult parameter_gradient(bool wanted, const OptionalView& parameter,
                                                  DType like, bool own_dtype) const;

  // A tensor over memory that it does not own.
  [[nodiscard]] Tensor borrow(const TensorView& view) const;

  // Draws one from PyTorch's generator if none is given and the ratio calls for it.
  [[nodiscard]] Seed seed(const OptionalTensor& given, double dropout_ratio);
  // The one that `seed` drew, or an empty tensor.
  [[nodiscard]] Tensor drawn_seed() const;

 private:
  // A tensor's place in memory, but for its address.
  [[nodiscard]] TensorView layout_of(const char* name, const Tensor& tensor,
                                     bool has_bools = false) const;
  [[nodiscard]] const void* aligned_copy(const TensorView& view) const;
  [[nodiscard]] Tensor empty(const TensorSpec& spec) const;
  [[nodiscard]] Tensor empty(const TensorSpec& spec, const Dims& strides) const;

  Check check_;
  const Tensor& first_;
  Context context_;
  int32_t device_type_;
  int32_t device_index_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  OptionalTensor drawn_seed_;
  mutable std::vector<Tensor> aligned_copies_;
};

// Whether bit `index` of a backward operator's `wanted` argument is set.
inline bool wants(int64_t wanted, int index) { return (wanted >> index & 1) != 0; }

}  // namespace fusegrad::bindings

// Registers `function` as the CPU and, if they are built, CUDA kernel of fusegrad::`function`.
#define FUSEGRAD_REGISTER(function)                                             \
  STABLE_TORCH_LIBRARY_IMPL(fusegrad, CPU, library) {                           \
    library.impl(#function, &noting_argument_errors<TORCH_BOX(&(function))>);   \
  }                                                                             \
  STABLE_TORCH_LIBRARY_IMPL(fusegrad, CUDA, library) {                          \
    if (fusegrad::kCudaBuilt)                                                   \
      library.impl(#function, &noting_argument_errors<TORCH_BOX(&(function))>); \
  }
