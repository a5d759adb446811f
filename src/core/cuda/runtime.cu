#include <cuda.h>
#include <cuda_runtime.h>

#include <bit>
#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>

#include "core/cuda/runtime.h"

namespace fusegrad::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;
constexpr int kPortableClusterSize = 8;
constexpr int kFirstDriverToCaptureEarlyStarts = 12030;

// Stands for all kernels in questions about the device and the code built for it.
__global__ void probe() {}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("fusegrad: CUDA error: ") + cudaGetErrorString(status));
}

cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device));
  return device;
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, current_device()));
  return value;
}

// Lets a kernel have all the shared memory and the largest clusters that the device offers.
void lift_limits(Kernel kernel) {
  static std::mutex mutex;
  static std::set<std::pair<int, Kernel>> lifted;
  const std::lock_guard lock(mutex);
  const std::pair key{current_device(), kernel};
  if (lifted.contains(key)) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)));
  if (attribute(cudaDevAttrClusterLaunch) != 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  lifted.insert(key);
}

class Configuration {
 public:
  Configuration(const Launch& shape, cudaStream_t stream, bool starts_early) {
    config_.gridDim = dim3(static_cast<unsigned>(shape.blocks));
    config_.blockDim = dim3(shape.threads_x, shape.threads_y);
    config_.dynamicSmemBytes = shape.shared_bytes;
    config_.stream = stream;
    config_.attrs = attributes_;
    if (shape.cluster_size > 1) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {
          static_cast<unsigned>(shape.cluster_size), 1, 1};
    }
    if (starts_early) {
      add(cudaLaunchAttributeProgrammaticStreamSerialization)
          .programmaticStreamSerializationAllowed = 1;
    }
  }

  Configuration(const Configuration&) = delete;
  Configuration& operator=(const Configuration&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute attributes_[2]{};
};

GpuProfile query_profile() {
  GpuProfile gpu{
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
      .shared_bytes_per_multiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .l2_bytes = attribute(cudaDevAttrL2CacheSize)};
  const auto kernel = reinterpret_cast<Kernel>(&probe);
  cudaFuncAttributes code{};
  check(cudaFuncGetAttributes(&code, kernel));
  // Code built for an older chip lacks the instructions for what follows, wherever it runs.
  if (code.ptxVersion < 90) return gpu;
  gpu.has_tiles = attribute(cudaDevAttrComputeCapabilityMajor) == 9;
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  gpu.starts_kernels_early = driver >= kFirstDriverToCaptureEarlyStarts;
  if (attribute(cudaDevAttrClusterLaunch) == 0) return gpu;

  lift_limits(kernel);
  for (int size = 2; size <= kMaxClusterSize; ++size) {
    const Configuration config({size, kWarpSize, 1, gpu.shared_bytes_per_block, size}, {}, false);
    if (cudaOccupancyMaxActiveClusters(&gpu.clusters[size], kernel, config.get()) != cudaSuccess) {
      cudaGetLastError();
      gpu.clusters[size] = 0;
    }
  }
  return gpu;
}

}  // namespace

void launch_with(const Context& context, Kernel kernel, const Launch& shape, void** arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > std::numeric_limits<int>::max()) check(cudaErrorInvalidConfiguration);
  if (shape.shared_bytes > kDefaultSharedBytes || shape.cluster_size > kPortableClusterSize) {
    lift_limits(kernel);
  }
  const Configuration config(shape, stream_of(context), profile().starts_kernels_early);
  check(cudaLaunchKernelExC(config.get(), kernel, arguments));
}

const GpuProfile& profile() {
  // Every launch asks, so each thread keeps its own and needs no lock.
  thread_local std::map<int, GpuProfile> profiles;
  const int device = current_device();
  const auto known = profiles.find(device);
  return known != profiles.end() ? known->second
                                 : profiles.emplace(device, query_profile()).first->second;
}

std::string obstacle() {
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, reinterpret_cast<Kernel>(probe));
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

TileMap map_tiles(const TiledTensor& tensor) {
  // Asked of the runtime, so that the library does not link to the driver.
  static const auto encode = [] {
    void* entry = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000,
                                           cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &entry, cudaEnableDefault));
#endif
    if (entry == nullptr) check(cudaErrorNotSupported);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  constexpr int kRank = TiledTensor::kRank;
  constexpr cuuint32_t kBox[kRank]{kTileSize, kTileSize, 1, 1, 1};
  constexpr cuuint32_t kSteps[kRank]{1, 1, 1, 1, 1};
  cuuint64_t sizes[kRank];
  cuuint64_t stride_bytes[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = tensor.sizes[i];
    stride_bytes[i] = 2 * tensor.strides[i];
  }
  // A driver call needs a current context, which a thread that has launched nothing may lack.
  check(cudaSetDevice(current_device()));
  CUtensorMap encoded;
  if (encode(&encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(tensor.data), sizes,
             stride_bytes + 1, kBox, kSteps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    check(cudaErrorInvalidValue);
  }
  return std::bit_cast<TileMap>(encoded);
}

std::shared_ptr<void> allocate(const Context& context, size_t bytes) {
  void* block = nullptr;
  check(cudaMallocAsync(&block, bytes, stream_of(context)));
  return {block, [stream = stream_of(context)](void* owned) { cudaFreeAsync(owned, stream); }};
}

void fill_bytes(const Context& context, void* data, int64_t bytes, uint8_t value) {
  check(cudaMemsetAsync(data, value, bytes, stream_of(context)));
}

}  // namespace fusegrad::cuda
