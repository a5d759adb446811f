// The part of cuBLASLt's ABI that is used, found in the copy that PyTorch has loaded.
//
// It is declared here because the bindings are built without CUDA's headers, and link to no BLAS.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace fusegrad::bindings::lt {

using Object = void*;
// 0 is success.
using Status = int;

// Element types, arithmetic, and the attributes of a product and of a preference.
inline constexpr int kFloat32 = 0, kFloat16 = 2, kBFloat16 = 14;
inline constexpr int kInFloat32 = 68, kInTf32 = 77;
inline constexpr int kTransposesA = 3, kTransposesB = 4, kEpilogue = 7, kBias = 8;
inline constexpr int kMostWorkspace = 1, kReductions = 3, kAlignments[] = {5, 6, 7, 8};
inline constexpr uint32_t kAddsBias = 4, kReducesInFloat32 = 2;

struct Choice {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int others[6];
};

template <class Signature>
struct Function;

template <class... Arguments>
struct Function<Status(Arguments...)> {
  Status (*address)(Arguments...) = nullptr;

  explicit Function(const char* name) {
    if (void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD)) {
      address = reinterpret_cast<decltype(address)>(dlsym(library, name));
    }
  }

  // Whether it exists, and succeeded.
  bool operator()(Arguments... arguments) const {
    return address != nullptr && address(arguments...) == 0;
  }
};

using Destroy = Function<Status(Object)>;
using Set = Function<Status(Object, int, const void*, size_t)>;

struct Library {
  Function<Status(Object*)> create{"cublasLtCreate"};
  Function<Status(Object*, int, int)> create_product{"cublasLtMatmulDescCreate"};
  Set set_of_product{"cublasLtMatmulDescSetAttribute"};
  Destroy destroy_product{"cublasLtMatmulDescDestroy"};
  Function<Status(Object*, int, uint64_t, uint64_t, int64_t)> create_layout{
      "cublasLtMatrixLayoutCreate"};
  Destroy destroy_layout{"cublasLtMatrixLayoutDestroy"};
  Function<Status(Object*)> create_preference{"cublasLtMatmulPreferenceCreate"};
  Set set_of_preference{"cublasLtMatmulPreferenceSetAttribute"};
  Destroy destroy_preference{"cublasLtMatmulPreferenceDestroy"};
  Function<Status(Object, Object, Object, Object, Object, Object, Object, int, Choice*, int*)>
      choose{"cublasLtMatmulAlgoGetHeuristic"};
  Function<Status(Object, Object, const void*, const void*, Object, const void*, Object,
                  const void*, const void*, Object, void*, Object, const void*, void*, size_t,
                  void*)>
      multiply{"cublasLtMatmul"};
};

struct Owned {
  const Destroy& destroy;
  Object object = nullptr;

  explicit Owned(const Destroy& destroy) : destroy(destroy) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() {
    if (object != nullptr) destroy(object);
  }
};

}  // namespace fusegrad::bindings::lt
