// Contexts beyond the primary one, and the memory that goes when a context is destroyed or reset.
// A created context is a green one with every SM, so only one thread at a time may use it,
// and destroying it before its streams counts as a misuse.
#include <cstdint>
#include <map>

#include "memory.hpp"

namespace standin {
namespace {

struct CreatedContext {
  CUgreenCtx green;
  CUdevice device;
};

struct Allocation {
  size_t bytes;
  CUdevice device;
  CUcontext created_context;  // null for the primary one
};

auto& created_contexts = *new std::map<CUcontext, CreatedContext>;
auto& allocations = *new std::map<CUdeviceptr, Allocation>;
auto& resets = *new std::map<CUdevice, unsigned>;

class InPrimaryContext {
 public:
  explicit InPrimaryContext(CUdevice device) : device_(device) {
    CUcontext primary = nullptr;
    cuDevicePrimaryCtxRetain(&primary, device);
    cuCtxPushCurrent(primary);
  }
  InPrimaryContext(const InPrimaryContext&) = delete;
  InPrimaryContext& operator=(const InPrimaryContext&) = delete;
  ~InPrimaryContext() {
    cuCtxPopCurrent(nullptr);
    cuDevicePrimaryCtxRelease(device_);
  }

 private:
  CUdevice device_;
};

void FreeAllOf(CUdevice device, CUcontext created_context) {
  const InPrimaryContext entered(device);
  cuCtxSynchronize_v2(created_context);
  const std::lock_guard lock(memory_mutex);
  for (const auto& [address, allocation] : std::map(allocations)) {
    if (allocation.device != device || allocation.created_context != created_context) continue;
    cuMemFree(address);
  }
}

bool IsActive(CUdevice device) {
  unsigned flags = 0;
  int active = 0;
  cuDevicePrimaryCtxGetState(device, &flags, &active);
  return active != 0;
}

}  // namespace
}  // namespace standin

using standin::allocations;
using standin::created_contexts;
using standin::memory_mutex;

extern "C" {

CUresult cuCtxCreate_v2(CUcontext* context, unsigned /*flags*/, CUdevice device) {
  CUcontext primary = nullptr;
  CUdevResource every_sm{};
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  if (const CUresult result = cuDevicePrimaryCtxRetain(&primary, device)) return result;
  cuDeviceGetDevResource(device, &every_sm, CU_DEV_RESOURCE_TYPE_SM);
  cuDevResourceGenerateDesc(&description, &every_sm, 1);
  cuGreenCtxCreate(&green, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  if (const CUresult result = cuCtxFromGreenCtx(context, green)) return result;
  const std::lock_guard lock(memory_mutex);
  created_contexts[*context] = {green, device};
  return cuCtxPushCurrent(*context);
}

CUresult cuCtxCreate_v3(CUcontext* context, CUexecAffinityParam*, int, unsigned flags,
                        CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext* context, CUctxCreateParams*, unsigned flags, CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy(CUcontext context) {
  std::unique_lock lock(memory_mutex);
  const auto entry = created_contexts.extract(context);
  lock.unlock();
  if (!entry) return CUDA_ERROR_INVALID_CONTEXT;
  CUcontext current = nullptr;
  cuCtxGetCurrent(&current);
  if (current == context) cuCtxPopCurrent(nullptr);
  standin::FreeAllOf(entry.mapped().device, context);
  cuGreenCtxDestroy(entry.mapped().green);
  return cuDevicePrimaryCtxRelease(entry.mapped().device);
}

// Unlike NVIDIA's, this leaves the context's streams and events usable.
CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  if (const CUresult result = cuDeviceGet(&device, device)) return result;
  if (standin::IsActive(device)) standin::FreeAllOf(device, nullptr);
  const std::lock_guard lock(memory_mutex);
  ++standin::resets[device];
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const std::lock_guard lock(memory_mutex);
  const CUresult result = STANDIN_SIMULATED(cuDevicePrimaryCtxRelease, 11000)(device);
  if (result == CUDA_SUCCESS && !standin::IsActive(device)) {
    std::erase_if(allocations, [&](const auto& entry) { return entry.second.device == device; });
  }
  return result;
}

CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned /*flags*/) {
  return cuDeviceGet(&device, device);
}

// The simulator never uses a handle twice. A primary context keeps its handle through a reset.
CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  CUdevice device = 0;
  if (const CUresult result = cuCtxGetDevice_v2(&device, context)) return result;
  if (context == nullptr) cuCtxGetCurrent(&context);
  const std::lock_guard lock(memory_mutex);
  *id = reinterpret_cast<std::uintptr_t>(context) << 16;
  if (!created_contexts.contains(context)) *id += standin::resets[device];
  return CUDA_SUCCESS;
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  CUcontext primary = nullptr;
  const CUresult result = cuStreamGetCtx_v2(stream, &primary, nullptr);
  return result != CUDA_SUCCESS ? result : cuCtxGetDevice_v2(device, primary);
}

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  standin::NoticeClosedExports();
  return STANDIN_SIMULATED(cuMemGetInfo, 3020)(free_bytes, total_bytes);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  const std::lock_guard lock(memory_mutex);
  standin::NoticeClosedExports();
  if (const CUresult result = STANDIN_SIMULATED(cuMemAlloc, 3020)(address, bytes)) return result;
  CUdevice device = 0;
  CUcontext context = nullptr;
  cuCtxGetDevice(&device);
  cuCtxGetCurrent(&context);
  allocations[*address] = {bytes, device, created_contexts.contains(context) ? context : nullptr};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  const std::lock_guard lock(memory_mutex);
  if (const auto result = standin::FreeToPool(address, nullptr)) return *result;
  if (const auto result = standin::FreeGraphMemory(address, nullptr)) return *result;
  // Numba frees with no context current, which the simulator refuses.
  std::optional<standin::InPrimaryContext> entered;
  CUcontext current = nullptr;
  cuCtxGetCurrent(&current);
  if (current == nullptr && allocations.contains(address))
    entered.emplace(allocations[address].device);
  const CUresult result = STANDIN_SIMULATED(cuMemFree, 3020)(address);
  if (result == CUDA_SUCCESS) allocations.erase(address);
  return result;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* bytes, CUdeviceptr inside) {
  const std::lock_guard lock(memory_mutex);
  for (const auto& [address, allocation] : allocations) {
    if (inside - address >= allocation.bytes) continue;
    if (base != nullptr) *base = address;
    if (bytes != nullptr) *bytes = allocation.bytes;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}
}
