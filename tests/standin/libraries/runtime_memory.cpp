// The runtime API: memory, and copies and fills, which move real bytes.
#include <atomic>
#include <cstring>

#include "runtime.hpp"

namespace standin {
namespace {

// No kernel computed what `.item()` reads, and a stray size can take all of the host's memory.
// So a copy of up to eight bytes to the host gives this, unless it is negative.
std::atomic<long long> scalar = 0;

CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

cudaMemoryType TypeOf(const void* pointer) {
  unsigned type = 0;
  cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Address(pointer));
  if (type == CU_MEMORYTYPE_DEVICE) return cudaMemoryTypeDevice;
  return type == CU_MEMORYTYPE_HOST ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
}

CUresult Copy(void* target, const void* source, size_t size, cudaStream_t stream) {
  const CUresult queued = cuMemcpyAsync(Address(target), Address(source), size, stream);
  if (queued != CUDA_SUCCESS || size == 0) return queued;
  const cudaMemoryType to = TypeOf(target);
  const cudaMemoryType from = TypeOf(source);
  const long long made_up =
      size <= sizeof(long long) && to != from && from == cudaMemoryTypeDevice ? scalar.load() : -1;
  // The runtime has finished with pageable memory when it returns; the simulator has not.
  const bool pageable = to == cudaMemoryTypeUnregistered || from == cudaMemoryTypeUnregistered;
  if (!pageable && made_up < 0) return CUDA_SUCCESS;
  CUstreamCaptureStatus capture{};
  cuStreamIsCapturing(stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) return CUDA_SUCCESS;
  const RelaxedCapture relaxed;
  const CUresult done = cuStreamSynchronize(stream);
  if (made_up >= 0) std::memcpy(target, &made_up, size);
  return done;
}

// Both of the runtime's frees wait for all the work on the GPU.
template <typename Free>
cudaError_t FreeWhenIdle(const void* pointer, Free free) {
  return WithContext([&] {
    if (pointer == nullptr) return CUDA_SUCCESS;
    const CUresult idle = cuCtxSynchronize();
    return idle != CUDA_SUCCESS ? idle : free();
  });
}

}  // namespace
}  // namespace standin

using standin::Address;
using standin::WithContext;

extern "C" {

long long standin_exchange_scalar(long long value) { return standin::scalar.exchange(value); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  STANDIN_FORWARD(cuMemGetInfo(free, total));
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  *pointer = nullptr;
  STANDIN_FORWARD(size == 0 ? CUDA_SUCCESS
                            : cuMemAlloc(reinterpret_cast<CUdeviceptr*>(pointer), size));
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) {
  *pointer = nullptr;
  STANDIN_FORWARD(size == 0 ? CUDA_SUCCESS : cuMemHostAlloc(pointer, size, flags));
}

cudaError_t cudaMallocHost(void** pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }

cudaError_t cudaFree(void* pointer) {
  return standin::FreeWhenIdle(pointer, [&] { return cuMemFree(Address(pointer)); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return standin::FreeWhenIdle(pointer, [&] { return cuMemFreeHost(pointer); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  return standin::WithDriver([&] {
    attributes->type = standin::TypeOf(pointer);
    attributes->device = cudaInvalidDeviceId;
    void* same = const_cast<void*>(pointer);
    attributes->hostPointer = attributes->type == cudaMemoryTypeDevice ? nullptr : same;
    attributes->devicePointer = attributes->type == cudaMemoryTypeUnregistered ? nullptr : same;
    if (attributes->type == cudaMemoryTypeUnregistered) return CUDA_SUCCESS;
    return cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                 Address(pointer));
  });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  STANDIN_FORWARD(standin::Copy(target, source, size, stream));
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
  const cudaError_t queued = cudaMemcpyAsync(target, source, size, kind, nullptr);
  const bool on_device = standin::TypeOf(target) == cudaMemoryTypeDevice &&
                         standin::TypeOf(source) == cudaMemoryTypeDevice;
  return queued != cudaSuccess || on_device ? queued : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpy2DAsync(void* target, size_t target_pitch, const void* source,
                              size_t source_pitch, size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  if (width > target_pitch || width > source_pitch) {
    return standin::Finish(cudaErrorInvalidPitchValue);
  }
  cudaError_t result = cudaSuccess;
  for (size_t row = 0; row < height && result == cudaSuccess; ++row) {
    result =
        cudaMemcpyAsync(static_cast<char*>(target) + row * target_pitch,
                        static_cast<const char*>(source) + row * source_pitch, width, kind, stream);
  }
  return result;
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t size, cudaStream_t stream) {
  STANDIN_FORWARD(cuMemsetD8Async(Address(target), static_cast<unsigned char>(byte), size, stream));
}

cudaError_t cudaMemset(void* target, int byte, size_t size) {
  return cudaMemsetAsync(target, byte, size, nullptr);
}
}
