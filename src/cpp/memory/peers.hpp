#pragma once

#include <vector>

#include "driver/context.hpp"

namespace gpustream {

// The other GPUs that can reach the memory of this one. Asking opens none of them.
inline std::vector<CUdevice> PeersOf(const Context& context) {
  const Driver& driver = context.driver();
  std::vector<CUdevice> peers;
  int count = 0;
  if (driver.DeviceCanAccessPeer) driver.DeviceGetCount(&count);
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    if (ordinal == context.ordinal()) continue;
    CUdevice other = 0;
    int can_access = 0;
    driver.DeviceGet(&other, ordinal);
    driver.DeviceCanAccessPeer(&can_access, other, context.gpu().device);
    if (can_access != 0) peers.push_back(other);
  }
  return peers;
}

}  // namespace gpustream
