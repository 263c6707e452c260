// The runtime API: errors, versions and devices.
#include <map>
#include <mutex>
#include <utility>

#include "runtime.hpp"

namespace standin {
namespace {

thread_local cudaError_t last_error = cudaSuccess;

// The runtime retains each primary context once, and never releases it.
CUresult FindPrimary(CUdevice device, CUcontext* context) {
  static std::mutex mutex;
  static auto& primaries = *new std::map<CUdevice, CUcontext>;
  const std::lock_guard lock(mutex);
  CUcontext& primary = primaries[device];
  const CUresult result = primary ? CUDA_SUCCESS : cuDevicePrimaryCtxRetain(&primary, device);
  *context = primary;
  return result;
}

CUresult EnterDevice(CUdevice device) {
  CUcontext primary = nullptr;
  const CUresult result = FindPrimary(device, &primary);
  return result != CUDA_SUCCESS ? result : cuCtxSetCurrent(primary);
}

CUresult Describe(cudaDeviceProp& card, CUdevice device) {
  card = {};
  if (const CUresult result = cuDeviceGetName(card.name, sizeof card.name, device)) return result;
  cuDeviceGetUuid(&card.uuid, device);
  cuDeviceTotalMem(&card.totalGlobalMem, device);
  const auto read = [&](auto& field, cudaDeviceAttr attribute) {
    int value = 0;
    cuDeviceGetAttribute(&value, static_cast<CUdevice_attribute>(attribute), device);
    field = value;
  };
  read(card.major, cudaDevAttrComputeCapabilityMajor);
  read(card.minor, cudaDevAttrComputeCapabilityMinor);
  read(card.multiProcessorCount, cudaDevAttrMultiProcessorCount);
  read(card.warpSize, cudaDevAttrWarpSize);
  read(card.maxThreadsPerBlock, cudaDevAttrMaxThreadsPerBlock);
  read(card.maxThreadsPerMultiProcessor, cudaDevAttrMaxThreadsPerMultiProcessor);
  read(card.maxBlocksPerMultiProcessor, cudaDevAttrMaxBlocksPerMultiprocessor);
  read(card.maxThreadsDim[0], cudaDevAttrMaxBlockDimX);
  read(card.maxThreadsDim[1], cudaDevAttrMaxBlockDimY);
  read(card.maxThreadsDim[2], cudaDevAttrMaxBlockDimZ);
  read(card.maxGridSize[0], cudaDevAttrMaxGridDimX);
  read(card.maxGridSize[1], cudaDevAttrMaxGridDimY);
  read(card.maxGridSize[2], cudaDevAttrMaxGridDimZ);
  read(card.regsPerBlock, cudaDevAttrMaxRegistersPerBlock);
  read(card.regsPerMultiprocessor, cudaDevAttrMaxRegistersPerMultiprocessor);
  read(card.sharedMemPerBlock, cudaDevAttrMaxSharedMemoryPerBlock);
  read(card.sharedMemPerBlockOptin, cudaDevAttrMaxSharedMemoryPerBlockOptin);
  read(card.sharedMemPerMultiprocessor, cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  read(card.totalConstMem, cudaDevAttrTotalConstantMemory);
  read(card.l2CacheSize, cudaDevAttrL2CacheSize);
  read(card.memoryBusWidth, cudaDevAttrGlobalMemoryBusWidth);
  read(card.pciBusID, cudaDevAttrPciBusId);
  read(card.integrated, cudaDevAttrIntegrated);
  read(card.unifiedAddressing, cudaDevAttrUnifiedAddressing);
  read(card.canMapHostMemory, cudaDevAttrCanMapHostMemory);
  read(card.concurrentKernels, cudaDevAttrConcurrentKernels);
  read(card.streamPrioritiesSupported, cudaDevAttrStreamPrioritiesSupported);
  return CUDA_SUCCESS;
}

const char* ErrorText(CUresult (*describe)(CUresult, const char**), cudaError_t error) {
  const char* text = nullptr;
  describe(static_cast<CUresult>(error), &text);
  return text != nullptr ? text : "unrecognized error code";
}

}  // namespace

cudaError_t Finish(int result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

CUresult StartDriver() {
  static const CUresult result = cuInit(0);
  return result;
}

CUresult EnsureContext() {
  CUdevice device = 0;
  CUcontext primary = nullptr;
  if (const CUresult result = StartDriver()) return result;
  const CUresult current = cuCtxGetDevice(&device);
  if (current == CUDA_ERROR_INVALID_CONTEXT) return EnterDevice(0);
  return current != CUDA_SUCCESS ? current : FindPrimary(device, &primary);
}

}  // namespace standin

using standin::WithContext;
using standin::WithDriver;

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(standin::last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return standin::last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  return standin::ErrorText(cuGetErrorName, error);
}

const char* cudaGetErrorString(cudaError_t error) {
  return standin::ErrorText(cuGetErrorString, error);
}

cudaError_t cudaDriverGetVersion(int* version) {
  return standin::Finish(cuDriverGetVersion(version));
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* status) {
  return WithDriver([&] {
    return cuGetProcAddress(name, function, static_cast<int>(version), flags,
                            reinterpret_cast<CUdriverProcAddressQueryResult*>(status));
  });
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  return WithDriver([&] { return cuDeviceGetCount(count); });
}

cudaError_t cudaSetDevice(int device) {
  return WithDriver([&] { return standin::EnterDevice(device); });
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return WithDriver([&] {
    const CUresult result = cuCtxGetDevice(device);
    return result == CUDA_ERROR_INVALID_CONTEXT ? CUDA_SUCCESS : result;
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  return WithDriver([&] { return standin::Describe(*card, device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return WithDriver([&] {
    return cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device);
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return WithDriver([&] { return cuDeviceGetPCIBusId(text, size, device); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  STANDIN_FORWARD(cuCtxGetStreamPriorityRange(least, greatest));
}

cudaError_t cudaDeviceSynchronize() { STANDIN_FORWARD(cuCtxSynchronize()); }

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  return WithDriver([&] { return cuDeviceCanAccessPeer(can, device, peer); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return WithContext([&] {
    CUcontext context = nullptr;
    const CUresult result = standin::FindPrimary(peer, &context);
    return result != CUDA_SUCCESS ? result : cuCtxEnablePeerAccess(context, flags);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* target, int target_device, const void* source,
                                int source_device, size_t size, cudaStream_t stream) {
  return WithContext([&] {
    CUcontext to = nullptr;
    CUcontext from = nullptr;
    if (const CUresult result = standin::FindPrimary(target_device, &to)) return result;
    if (const CUresult result = standin::FindPrimary(source_device, &from)) return result;
    return cuMemcpyPeerAsync(reinterpret_cast<CUdeviceptr>(target), to,
                             reinterpret_cast<CUdeviceptr>(source), from, size, stream);
  });
}
}
