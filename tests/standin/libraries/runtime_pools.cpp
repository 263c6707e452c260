// The runtime API: pools, graph memory, and the other ways to take memory. Its structures and
// numbers are the driver's.
#include "runtime.hpp"

namespace standin {
namespace {

CUdeviceptr* AsAddress(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

}  // namespace
}  // namespace standin

using standin::AsAddress;

extern "C" {

cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned flags) {
  STANDIN_FORWARD(cuMemAllocManaged(AsAddress(pointer), size, flags));
}

cudaError_t cudaMallocPitch(void** pointer, size_t* pitch, size_t width, size_t height) {
  STANDIN_FORWARD(cuMemAllocPitch(AsAddress(pointer), pitch, width, height, 4));
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  STANDIN_FORWARD(cuMemAllocAsync(AsAddress(pointer), size, stream));
}

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t size, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  STANDIN_FORWARD(cuMemAllocFromPoolAsync(AsAddress(pointer), size, pool, stream));
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  STANDIN_FORWARD(cuMemFreeAsync(reinterpret_cast<CUdeviceptr>(pointer), stream));
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device) {
  STANDIN_FORWARD(cuDeviceGetDefaultMemPool(pool, device));
}

cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  STANDIN_FORWARD(cuDeviceGetMemPool(pool, device));
}

cudaError_t cudaDeviceSetMemPool(int device, cudaMemPool_t pool) {
  STANDIN_FORWARD(cuDeviceSetMemPool(device, pool));
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  STANDIN_FORWARD(cuMemPoolCreate(pool, reinterpret_cast<const CUmemPoolProps*>(properties)));
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool) { STANDIN_FORWARD(cuMemPoolDestroy(pool)); }

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t pool, size_t keep_bytes) {
  STANDIN_FORWARD(cuMemPoolTrimTo(pool, keep_bytes));
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  STANDIN_FORWARD(cuMemPoolGetAttribute(pool, static_cast<CUmemPool_attribute>(attribute), value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value) {
  STANDIN_FORWARD(cuMemPoolSetAttribute(pool, static_cast<CUmemPool_attribute>(attribute), value));
}

cudaError_t cudaDeviceGraphMemTrim(int device) { STANDIN_FORWARD(cuDeviceGraphMemTrim(device)); }

cudaError_t cudaDeviceGetGraphMemAttribute(int device, cudaGraphMemAttributeType attribute,
                                           void* value) {
  STANDIN_FORWARD(
      cuDeviceGetGraphMemAttribute(device, static_cast<CUgraphMem_attribute>(attribute), value));
}
}
