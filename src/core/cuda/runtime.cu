#include <cuda.h>
#include <cuda_runtime.h>

#include <bit>
#include <cstdlib>
#include <limits>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <utility>

#include "core/chips.h"
#include "core/cuda/download.h"
#include "core/cuda/runtime.h"

namespace fusegrad::cuda {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;
constexpr int kPortableClusterSize = 8;
constexpr int kFirstDriverToCaptureEarlyStarts = 12030;
// Earlier ones make each wgmma wait for the one before, and BLAS is then the quicker.
constexpr int kFirstToolkitToOverlapWgmma = 12040;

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

// Asked of the runtime, so that the library does not link to the driver.
template <class Function>
Function* driver_function(const char* name) {
  void* entry = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &entry, 12000, cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint(name, &entry, cudaEnableDefault));
#endif
  if (entry == nullptr) check(cudaErrorNotSupported);
  return reinterpret_cast<Function*>(entry);
}

CUcontext current_context() {
  static const auto get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  return get(&context) == CUDA_SUCCESS ? context : nullptr;
}

CUcontext context_of(cudaStream_t stream) {
  static const auto get = driver_function<decltype(cuStreamGetCtx)>("cuStreamGetCtx");
  CUcontext context = nullptr;
  return get(stream, &context) == CUDA_SUCCESS ? context : nullptr;
}

class CurrentContextGuard {
 public:
  explicit CurrentContextGuard(CUcontext context) {
    static const auto push = driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
    is_pushed_ = context != nullptr && push(context) == CUDA_SUCCESS;
  }

  CurrentContextGuard(const CurrentContextGuard&) = delete;
  CurrentContextGuard& operator=(const CurrentContextGuard&) = delete;

  ~CurrentContextGuard() {
    if (is_pushed_) pop_(nullptr);
  }

 private:
  decltype(cuCtxPopCurrent)* pop_ = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
  bool is_pushed_;
};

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
  gpu.has_tiles = attribute(cudaDevAttrComputeCapabilityMajor) == 9 &&
                  CUDART_VERSION >= kFirstToolkitToOverlapWgmma;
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

Chip query_chip() {
  // Two transfers a cycle, of a clock in kHz on a bus in bits.
  const double peak =
      2e-3 * attribute(cudaDevAttrMemoryClockRate) * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  return chip_for(10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                      attribute(cudaDevAttrComputeCapabilityMinor),
                  peak / attribute(cudaDevAttrMultiProcessorCount));
}

// Empty unless a test asks for another chip's plans.
std::string_view imitated() {
  static const char* const name = std::getenv("FUSEGRAD_PLAN_FOR");
  return name == nullptr ? "" : name;
}

}  // namespace

void launch_with(const Context& context, Kernel kernel, const Launch& shape, void** arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > std::numeric_limits<int>::max()) check(cudaErrorInvalidConfiguration);
  // The driver would accept more than an imitated chip has.
  const GpuProfile& gpu = profile(context);
  if (shape.shared_bytes > gpu.shared_bytes_per_block) check(cudaErrorInvalidConfiguration);
  if (shape.shared_bytes > kDefaultSharedBytes || shape.cluster_size > kPortableClusterSize) {
    lift_limits(kernel);
  }
  const Configuration config(shape, stream_of(context), gpu.starts_kernels_early);
  check(cudaLaunchKernelExC(config.get(), kernel, arguments));
}

const GpuProfile& profile(const Context& context) {
  // Every launch asks, so each thread keeps its own and needs no lock. A green context has only
  // some of its device's multiprocessors, and room for smaller clusters.
  thread_local std::map<std::pair<int, CUcontext>, GpuProfile> profiles;
  const std::pair key{current_device(), context_of(stream_of(context))};
  if (const auto known = profiles.find(key); known != profiles.end()) return known->second;
  const CurrentContextGuard guard(key.second);
  const GpuProfile real = query_profile();
  return profiles.emplace(key, imitated().empty() ? real : imitate(imitated(), real).profile)
      .first->second;
}

const Chip& chip() {
  thread_local std::map<int, Chip> chips;
  const int device = current_device();
  if (const auto known = chips.find(device); known != chips.end()) return known->second;
  return chips.emplace(device, imitated().empty() ? query_chip() : imitate(imitated(), {}).chip)
      .first->second;
}

std::string obstacle() {
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, reinterpret_cast<Kernel>(probe));
  cudaGetLastError();
  if (status == cudaSuccess) return "";
  std::string reason = cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver || status == cudaErrorUnsupportedPtxVersion) {
    return reason + ". Update the driver, or rebuild with CUDA_HOME set to an older toolkit";
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    return reason + ". Rebuild on this machine, or with this GPU among CUDAARCHS";
  }
  return reason;
}

TileMap map_tiles(const TiledTensor& tensor) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr int kRank = TiledTensor::kRank;
  const bool is_tf32 = tensor.element_bytes == 4;
  const cuuint32_t box[kRank]{is_tf32 ? kTileSize / 2U : kTileSize, kTileSize, 1, 1, 1};
  constexpr cuuint32_t kSteps[kRank]{1, 1, 1, 1, 1};
  cuuint64_t sizes[kRank];
  cuuint64_t stride_bytes[kRank];
  for (int i = 0; i < kRank; ++i) {
    sizes[i] = tensor.sizes[i];
    stride_bytes[i] = tensor.element_bytes * tensor.strides[i];
  }
  // A driver call needs a current context, which a thread that has launched nothing may lack.
  // Setting the device would replace any other one, such as a green context, by the primary.
  if (current_context() == nullptr) check(cudaSetDevice(current_device()));
  CUtensorMap encoded;
  if (encode(&encoded, is_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
             kRank, const_cast<void*>(tensor.data), sizes, stride_bytes + 1, box, kSteps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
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

void download(const Context& context, void* to, const void* from, int64_t bytes) {
  cudaStreamCaptureStatus capture{};
  check(cudaStreamIsCapturing(stream_of(context), &capture));
  if (capture != cudaStreamCaptureStatusNone) {
    throw std::runtime_error(
        "fusegrad: a CUDA graph cannot hold a sparse gradient, whose size depends on the ids");
  }
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream_of(context)));
  check(cudaStreamSynchronize(stream_of(context)));
}

}  // namespace fusegrad::cuda
