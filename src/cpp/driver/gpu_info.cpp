#include "driver/gpu_info.hpp"

#include <array>

#include "sharing/uuid_text.hpp"

namespace gpustream {

int ReadAttribute(const Driver& driver, CUdevice device, CUdevice_attribute attribute) {
  int value = 0;
  driver.DeviceGetAttribute(&value, attribute, device);
  return value;
}

bool IsSharedThroughMps(const Driver& driver, CUdevice device) {
  return driver.version() >= 12030 &&
         ReadAttribute(driver, device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED) != 0;
}

int OrdinalOf(const Driver& driver, CUdevice device) {
  for (int ordinal = 0;; ++ordinal) {
    CUdevice each = 0;
    driver.DeviceGet(&each, ordinal);
    if (each == device) return ordinal;
  }
}

GpuInfo DescribeGpu(const Driver& driver, int ordinal) {
  GpuInfo gpu;
  driver.DeviceGet(&gpu.device, ordinal);
  std::array<char, 256> name{};
  driver.DeviceGetName(name.data(), name.size() - 1, gpu.device);
  gpu.name = name.data();
  CUuuid uuid{};
  driver.DeviceGetUuid(&uuid, gpu.device);
  gpu.uuid = UuidText(uuid.bytes);
  driver.DeviceTotalMem(&gpu.total_bytes, gpu.device);
  gpu.sm_count = ReadAttribute(driver, gpu.device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  gpu.major = ReadAttribute(driver, gpu.device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  gpu.minor = ReadAttribute(driver, gpu.device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  return gpu;
}

std::vector<GpuInfo> DescribeGpus(const Driver& driver) {
  int count = 0;
  driver.DeviceGetCount(&count);
  std::vector<GpuInfo> gpus;
  gpus.reserve(count);
  for (int ordinal = 0; ordinal < count; ++ordinal) gpus.push_back(DescribeGpu(driver, ordinal));
  return gpus;
}

}  // namespace gpustream
