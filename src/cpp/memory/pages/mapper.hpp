// The driver's calls on addresses. The caller makes the context current.
#pragma once

#include <vector>

#include "memory/pages/pages.hpp"

namespace gpustream {

// Page tables need memory of their own, so mapping may throw CardFull.
class Mapper {
 public:
  Mapper(const Driver& driver, std::size_t granularity, const std::vector<CUdevice>& users)
      : driver_(driver), granularity_(granularity) {
    for (const CUdevice gpu : users) {
      CUmemAccessDesc& access = access_.emplace_back();
      access.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
      access.location.id = gpu;
      access.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
  }

  std::optional<Range> Reserve(std::size_t size) const {
    CUdeviceptr address = 0;
    const CUresult result = driver_.MemAddressReserve.Try(&address, size, granularity_, 0, 0);
    // The arguments are valid, so either code can only mean that the size is too much.
    if (result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_INVALID_VALUE)
      return std::nullopt;
    driver_.MemAddressReserve.Check(result);
    return Range{address, address + size};
  }
  void Free(Range reserved) const noexcept {
    driver_.MemAddressFree.Release(reserved.begin, reserved.size());
  }

  void Map(CUdeviceptr address, Page page) const {
    if (!CardGrants(driver_.MemMap, address, page.size, 0, page.handle, 0)) throw CardFull(0);
  }
  void GrantAccess(Range range) const {
    if (!CardGrants(driver_.MemSetAccess, range.begin, range.size(), access_.data(),
                    access_.size())) {
      throw CardFull(0);
    }
  }
  void Unmap(Range page) const { driver_.MemUnmap(page.begin, page.size()); }

 private:
  const Driver& driver_;
  std::size_t granularity_;
  std::vector<CUmemAccessDesc> access_;
};

}  // namespace gpustream
