// The runtime API: launches, and the hooks that nvcc's host code calls, which the headers
// crt/host_runtime.h and crt/device_functions.h declare.
#include <vector>

#include "runtime.hpp"

namespace standin {
namespace {

// A stack, since the arguments of a <<<>>> launch may launch too.
thread_local std::vector<cudaLaunchConfig_t> pending_launches;

}  // namespace
}  // namespace standin

extern "C" {

void** __cudaRegisterFatBinary(void* /*code*/) {
  static void* handle = nullptr;
  return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}
char __cudaInitModule() { return 1; }

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(function));
  return cudaSuccess;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  standin::pending_launches.push_back({grid, block, shared_bytes, stream, nullptr, 0});
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                       cudaStream_t* stream) {
  if (standin::pending_launches.empty()) return standin::Finish(cudaErrorMissingConfiguration);
  const cudaLaunchConfig_t launch = standin::pending_launches.back();
  standin::pending_launches.pop_back();
  *grid = launch.gridDim;
  *block = launch.blockDim;
  *shared_bytes = launch.dynamicSmemBytes;
  *stream = launch.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes, cudaStream_t stream) {
  STANDIN_FORWARD(cuLaunchKernel(standin::AnyKernel(), grid.x, grid.y, grid.z, block.x, block.y,
                                 block.z, shared_bytes, stream, arguments, nullptr));
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchCooperativeKernel(const void*, dim3 grid, dim3 block, void** arguments,
                                        size_t shared_bytes, cudaStream_t stream) {
  STANDIN_FORWARD(cuLaunchCooperativeKernel(standin::AnyKernel(), grid.x, grid.y, grid.z, block.x,
                                            block.y, block.z, shared_bytes, stream, arguments));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void*, void** arguments) {
  const dim3 grid = launch->gridDim;
  const dim3 block = launch->blockDim;
  const auto shared_bytes = static_cast<unsigned>(launch->dynamicSmemBytes);
  const CUlaunchConfig config{grid.x,  grid.y,       grid.z,         block.x, block.y,
                              block.z, shared_bytes, launch->stream, nullptr, 0};
  STANDIN_FORWARD(cuLaunchKernelEx(&config, standin::AnyKernel(), arguments, nullptr));
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
  STANDIN_FORWARD(CUDA_SUCCESS);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*function*/) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->maxDynamicSharedSizeBytes = 48 << 10;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 90;
  STANDIN_FORWARD(CUDA_SUCCESS);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* /*function*/,
                                                          int threads, size_t shared_bytes) {
  STANDIN_FORWARD(
      cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, nullptr, threads, shared_bytes));
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned /*flags*/) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}
}
