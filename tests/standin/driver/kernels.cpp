// Other people's modules and kernels, which compute nothing.
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "simulator.hpp"

namespace standin {
namespace {

// Every foreign module and function is the address of its GPU's byte here. Libraries and their
// kernels belong to no GPU, and have the last byte.
char foreign_code[65];
void* const kForeignLibrary = &foreign_code[64];

std::mutex launches_mutex;
auto& launches = *new std::map<CUstream, long long>;

std::atomic<long long> kernel_us = [] {
  const char* setting = std::getenv("STANDIN_KERNEL_US");
  return setting != nullptr ? std::strtoll(setting, nullptr, 10) : 0;
}();

bool IsForeign(CUfunction function) {
  return reinterpret_cast<std::uintptr_t>(function) -
             reinterpret_cast<std::uintptr_t>(foreign_code) <
         sizeof foreign_code;
}

CUresult LoadModule(CUmodule* module) {
  CUdevice device = 0;
  const CUresult result = cuCtxGetDevice(&device);
  *module = reinterpret_cast<CUmodule>(&foreign_code[device]);
  return result;
}

CUfunction LoadModelled(const char* name) {
  const RelaxedCapture relaxed;
  CUlibrary library = nullptr;
  CUkernel kernel = nullptr;
  cuLibraryLoadData(&library,
                    ".version 7.0\n.target sm_70\n.entry gpustream_spin(.param .u64 n) {}\n"
                    ".entry gpustream_real_time(.param .u64 n) {}",
                    nullptr, nullptr, 0, nullptr, nullptr, 0);
  cuLibraryGetKernel(&kernel, library, name);
  return reinterpret_cast<CUfunction>(kernel);
}

bool IsLaunchable(unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                  unsigned block_y, unsigned block_z) {
  const auto within = [](std::uint64_t count, std::uint64_t most) { return count - 1 < most; };
  return within(grid_x, INT32_MAX) && within(grid_y, 65535) && within(grid_z, 65535) &&
         within(block_z, 64) && within(std::uint64_t{block_x} * block_y * block_z, 1024);
}

// The kernel only takes its turn on the stream, which must be of the current GPU.
CUresult LaunchForeign(CUfunction function, CUstream stream) {
  CUcontext primary = nullptr;
  CUdevice streams_gpu = 0;
  CUdevice current_gpu = 0;
  if (const CUresult result = cuCtxGetDevice(&current_gpu)) return result;
  if (const CUresult result = cuStreamGetCtx_v2(stream, &primary, nullptr)) return result;
  cuCtxGetDevice_v2(&streams_gpu, primary);
  const void* code = function;
  if (streams_gpu != current_gpu) return CUDA_ERROR_INVALID_HANDLE;
  if (code != kForeignLibrary && code != &foreign_code[current_gpu]) {
    return CUDA_ERROR_INVALID_HANDLE;
  }

  static CUfunction spin = LoadModelled("gpustream_spin");
  static CUfunction real_time = LoadModelled("gpustream_real_time");
  const long long real_us = kernel_us;
  std::uint64_t duration_ns = real_us > 0 ? real_us * 1000 : 1000;
  void* arguments[] = {&duration_ns};
  const CUresult result = STANDIN_SIMULATED(cuLaunchKernel, 4000)(
      real_us > 0 ? real_time : spin, 1, 1, 1, 256, 1, 1, 0, stream, arguments, nullptr);
  const std::lock_guard lock(launches_mutex);
  if (result == CUDA_SUCCESS) ++launches[stream];
  return result;
}

}  // namespace
}  // namespace standin

extern "C" {

// How many foreign kernels have been queued or captured on a stream.
long long standin_count_launches(CUstream stream) {
  const std::lock_guard lock(standin::launches_mutex);
  return standin::launches[stream];
}

// The real time that each foreign kernel takes, from those launched or captured next.
long long standin_exchange_kernel_us(long long us) { return standin::kernel_us.exchange(us); }

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* jit_options,
                           void** jit_values, unsigned jit_count, CUlibraryOption* options,
                           void** values, unsigned count) {
  if (std::strstr(static_cast<const char*>(code), ".entry gpustream_") != nullptr) {
    return STANDIN_SIMULATED(cuLibraryLoadData, 12000)(library, code, jit_options, jit_values,
                                                       jit_count, options, values, count);
  }
  *library = static_cast<CUlibrary>(standin::kForeignLibrary);
  return CUDA_SUCCESS;
}

CUresult cuLibraryUnload(CUlibrary library) {
  if (library == standin::kForeignLibrary) return CUDA_SUCCESS;
  return STANDIN_SIMULATED(cuLibraryUnload, 12000)(library);
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  if (library != standin::kForeignLibrary) {
    return STANDIN_SIMULATED(cuLibraryGetKernel, 12000)(kernel, library, name);
  }
  *kernel = static_cast<CUkernel>(standin::kForeignLibrary);
  return CUDA_SUCCESS;
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  *function = reinterpret_cast<CUfunction>(kernel);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* /*path*/) {
  return standin::LoadModule(module);
}

CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  return standin::LoadModule(module);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* /*image*/, unsigned /*count*/,
                            CUjit_option* /*options*/, void** /*values*/) {
  return standin::LoadModule(module);
}

CUresult cuModuleUnload(CUmodule /*module*/) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* /*name*/) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction /*function*/) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = 2;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  using namespace standin;
  if (IsForeign(function)) {
    const bool launchable = IsLaunchable(grid_x, grid_y, grid_z, block_x, block_y, block_z);
    return launchable ? LaunchForeign(function, stream) : CUDA_ERROR_INVALID_VALUE;
  }
  return STANDIN_SIMULATED(cuLaunchKernel, 4000)(function, grid_x, grid_y, grid_z, block_x, block_y,
                                                 block_z, shared_bytes, stream, parameters, extra);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, parameters, extra);
}

CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig* config, CUfunction function, void** parameters,
                               void** extra) {
  CUlaunchConfig changed = *config;
  if (changed.hStream == nullptr) changed.hStream = CU_STREAM_PER_THREAD;
  return cuLaunchKernelEx(&changed, function, parameters, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction function, unsigned grid_x, unsigned grid_y,
                                   unsigned grid_z, unsigned block_x, unsigned block_y,
                                   unsigned block_z, unsigned shared_bytes, CUstream stream,
                                   void** parameters) {
  return cuLaunchKernel(function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                        stream, parameters, nullptr);
}
}
