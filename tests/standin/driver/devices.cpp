// What libraries ask of the driver beyond the simulator: a real card's name and limits, and
// entry points that say which function is missing.
#include <climits>
#include <cstdio>
#include <cstring>

#include "simulator.hpp"

namespace standin {
namespace {

// An H100's, from the table of compute capabilities in NVIDIA's programming guide.
int CardLimit(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z:
      return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X:
      return INT_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z:
      return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR:
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY:
      return 64 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return 228 << 10;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return 1'980'000;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return 2'619'000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return 5120;
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_DEFERRED_MAPPING_CUDA_ARRAY_SUPPORTED:
      return 1;
    default:
      return 0;
  }
}

}  // namespace
}  // namespace standin

extern "C" {

// gpustream binds no library to a GPU whose name ends in "(simulated)".
CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  const CUresult result = STANDIN_SIMULATED(cuDeviceGetName, 2000)(name, length, device);
  if (result != CUDA_SUCCESS) return result;
  constexpr char kOurs[] = "(stand-in)";
  if (char* mark = std::strstr(name, "(simulated)")) std::memcpy(mark, kOurs, sizeof kOurs);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const CUresult result = STANDIN_SIMULATED(cuDeviceGetAttribute, 2000)(value, attribute, device);
  if (result == CUDA_SUCCESS && *value == 0) *value = standin::CardLimit(attribute);
  return result;
}

// The first form, which programs built for CUDA 12 call, differs only on a GPU that MIG divides.
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) { return cuDeviceGetUuid_v2(uuid, device); }

CUresult cuDeviceGetPCIBusId(char* text, int size, CUdevice device) {
  int bus = 0;
  const CUresult result = cuDeviceGetAttribute(&bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device);
  std::snprintf(text, size, "0000:%02X:00.0", bus);
  return result;
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  const CUresult result = STANDIN_SIMULATED(cuGetErrorString, 6000)(code, text);
  if (result == CUDA_SUCCESS && code == CUDA_ERROR_NOT_SUPPORTED) {
    *text = standin::DescribeMissing();
  }
  return result;
}

// The simulator writes no log, so there is nothing to call back with.
CUresult cuLogsRegisterCallback(CUlogsCallback /*callback*/, void* /*data*/,
                                CUlogsCallbackHandle* handle) {
  if (handle != nullptr) *handle = nullptr;
  return CUDA_SUCCESS;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle /*handle*/) { return CUDA_SUCCESS; }
}
