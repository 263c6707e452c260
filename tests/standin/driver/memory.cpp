#include "memory.hpp"

#include <pthread.h>

#include <memory>

namespace standin {
namespace {

// A forked child's calls must fail, as the simulator makes them, and not wait for a lost thread.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { std::construct_at(&memory_mutex); });

}  // namespace

CUresult Pages::Reserve(CUdevice gpu, size_t wanted_bytes) {
  constexpr size_t kStepBytes = 32 << 20;  // NVIDIA's pools grow by this much at a time
  const RelaxedCapture relaxed;
  device = gpu;
  bytes = RoundUp(wanted_bytes, kStepBytes);
  if (bytes < wanted_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  return cuMemAddressReserve(&address, bytes, 0, 0, 0);
}

CUresult Pages::Map() {
  if (mapped) return CUDA_SUCCESS;
  const RelaxedCapture relaxed;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  if (const CUresult result = cuMemCreate(&handle, bytes, &properties, 0)) return result;
  cuMemMap(address, bytes, 0, handle, 0);
  cuMemRelease(handle);
  mapped = true;
  return cuMemSetAccess(address, bytes, &access, 1);
}

void Pages::Unmap() {
  const RelaxedCapture relaxed;
  if (mapped) cuMemUnmap(address, bytes);
  mapped = false;
}

void LastUse::Record(CUstream stream) {
  if (event_ != nullptr) cuEventDestroy(event_);
  cuEventCreate(&event_, 0);
  cuEventRecordWithFlags(event_, stream, 0);
}

bool LastUse::IsOver() {
  if (event_ == nullptr) return true;
  const RelaxedCapture relaxed;
  cuEventQuery(event_);  // the simulator answers first and runs the work afterwards
  if (cuEventQuery(event_) == CUDA_ERROR_NOT_READY) return false;
  cuEventDestroy(event_);
  event_ = nullptr;
  return true;
}

}  // namespace standin
