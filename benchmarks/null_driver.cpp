// A libcuda.so.1 that does nothing, so that a call through it costs only what the caller adds.
#include <cuda.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string_view>

namespace {

constexpr int kVersion = 13000;
char the_context;
std::uintptr_t last_handle = 0x1000;

CUresult Succeed() { return CUDA_SUCCESS; }

template <auto Value>
CUresult Write(decltype(Value)* out) {
  *out = Value;
  return CUDA_SUCCESS;
}

CUresult WriteContext(void** out) {
  *out = &the_context;
  return CUDA_SUCCESS;
}

CUresult WriteHandle(std::uintptr_t* out) {
  *out = last_handle += 16;
  return CUDA_SUCCESS;
}

CUresult Allocate(std::uintptr_t* out, std::size_t bytes) {
  static std::uintptr_t next = std::uintptr_t{1} << 40;
  const std::size_t step = bytes < (1 << 20) ? 512 : 2 << 20;
  *out = (next + step - 1) / step * step;
  next = *out + bytes;
  return CUDA_SUCCESS;
}

CUresult StreamContext(CUstream /*stream*/, void** out) { return WriteContext(out); }

CUresult StreamContexts(CUstream /*stream*/, void** out, void** green) {
  *green = nullptr;
  return WriteContext(out);
}

CUresult Name(char* name, int size, CUdevice /*device*/) {
  std::strncpy(name, "null", size);
  return CUDA_SUCCESS;
}

CUresult Attribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  static const std::map<CUdevice_attribute, int> kValues{
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9}};
  *value = kValues.contains(attribute) ? kValues.at(attribute) : 0;
  return CUDA_SUCCESS;
}

CUresult Priorities(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return CUDA_SUCCESS;
}

constexpr std::size_t kBytes = std::size_t{80} << 30;

CUresult MemoryInfo(std::size_t* free_bytes, std::size_t* total_bytes) {
  *free_bytes = *total_bytes = kBytes;
  return CUDA_SUCCESS;
}

template <typename Function>
void* Address(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

#pragma GCC visibility push(default)

CUresult cuDriverGetVersion(int* version) { return Write<kVersion>(version); }

CUresult cuGetProcAddress_v2(const char* symbol, void** pfn, int cudaVersion, cuuint64_t /*flags*/,
                             CUdriverProcAddressQueryResult* symbolStatus) {
  static const std::map<std::string_view, void*> kAnswers{
      {"cuDriverGetVersion", Address(Write<kVersion>)},
      {"cuDeviceGetCount", Address(Write<1>)},
      {"cuDeviceGet", Address(Write<0>)},
      {"cuCtxGetDevice", Address(Write<0>)},
      {"cuDeviceGetName", Address(Name)},
      {"cuDeviceGetAttribute", Address(Attribute)},
      {"cuDeviceTotalMem", Address(Write<kBytes>)},
      {"cuMemAlloc", Address(Allocate)},
      {"cuMemGetInfo", Address(MemoryInfo)},
      {"cuDevicePrimaryCtxRetain", Address(WriteContext)},
      {"cuCtxGetCurrent", Address(WriteContext)},
      {"cuCtxGetStreamPriorityRange", Address(Priorities)},
      {"cuStreamGetCtx", Address(StreamContext)},
      {"cuStreamCreateWithPriority", Address(WriteHandle)},
      {"cuEventCreate", Address(WriteHandle)}};
  const auto found = kAnswers.find(symbol);
  *pfn = found == kAnswers.end() ? Address(Succeed) : found->second;
  if (*pfn == Address(StreamContext) && cudaVersion >= 12050) *pfn = Address(StreamContexts);
  if (symbolStatus != nullptr) *symbolStatus = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

#undef cuGetProcAddress
extern "C" CUresult cuGetProcAddress(const char* symbol, void** pfn, int version,
                                     cuuint64_t flags) {
  return cuGetProcAddress_v2(symbol, pfn, version, flags, nullptr);
}

#pragma GCC visibility pop
