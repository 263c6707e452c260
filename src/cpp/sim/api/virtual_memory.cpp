// Address ranges, physical memory and the mappings between them.
#include <algorithm>
#include <bit>
#include <iterator>
#include <span>

#include "sim/api/api.hpp"

namespace gpustream::sim {
namespace {

void CheckGranular(std::uint64_t address, std::uint64_t size) {
  Require(size > 0 && size % kGranularityBytes == 0,
          "the size is not a positive multiple of the granularity");
  Require(address % kGranularityBytes == 0, "the address is not a multiple of the granularity");
}

Gpu& GpuAtLocation(const CUmemLocation& location) {
  Require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, "the location is not a device");
  return TheHost().GpuAt(location.id);
}

Gpu& GpuOfProperties(const CUmemAllocationProp* properties) {
  Require(Deref(properties).type == CU_MEM_ALLOCATION_TYPE_PINNED, "the type is not PINNED");
  Require(properties->win32HandleMetaData == nullptr &&
              std::ranges::count(properties->allocFlags.reserved, 0) == 4,
          "the properties were not zeroed");
  Gpu& gpu = GpuAtLocation(properties->location);
  if (properties->allocFlags.gpuDirectRDMACapable != 0 && !gpu.HasRdma()) {
    Refuse(CUDA_ERROR_INVALID_DEVICE);
  }
  return gpu;
}

std::vector<AddressSpace::Mappings::iterator> WholeMappings(Range range) {
  CheckGranular(range.address, range.size);
  auto found = TheHost().memory.Covering(range);
  Require(found.front()->second.kind == Mapping::Kind::kVirtual, "cuMemMap did not map the range");
  Require(found.front()->first == range.address &&
              found.back()->first + found.back()->second.size == range.End(),
          "the range covers only part of a mapping");
  return found;
}

}  // namespace

CUresult MemGetAllocationGranularity_v10020(size_t* granularity,
                                            const CUmemAllocationProp* properties,
                                            CUmemAllocationGranularity_flags /*option*/) {
  GpuOfProperties(properties);
  Deref(granularity) = kGranularityBytes;
  return CUDA_SUCCESS;
}

CUresult MemAddressReserve_v10020(CUdeviceptr* address, size_t size, size_t alignment,
                                  CUdeviceptr hint, unsigned long long flags) {
  AddressSpace& memory = TheHost().memory;
  CUdeviceptr& result = Deref(address);
  CheckGranular(hint, size);
  Require(alignment == 0 || std::has_single_bit(alignment), "the alignment is not a power of two");
  Require(flags == 0, "the flags must be 0");
  std::uint64_t left = memory.reservable_bytes;
  for (const auto& [base, reserved] : memory.reservations) left -= std::min(left, reserved);
  if (size > left || alignment > left) return CUDA_ERROR_OUT_OF_MEMORY;
  result = memory.NewAddress(size, std::max<std::uint64_t>(alignment, kGranularityBytes));
  memory.reservations[result] = size;
  return CUDA_SUCCESS;
}

CUresult MemAddressFree_v10020(CUdeviceptr address, size_t size) {
  Host& host = TheHost();
  const auto reservation = host.memory.reservations.find(address);
  Require(reservation != host.memory.reservations.end() && reservation->second == size,
          "the address and size are not those of a live reservation");
  const auto left = host.memory.Overlapping({address, size});
  for (const auto& mapping : left) {
    if (mapping->second.abandoned) continue;
    Misuse(CUDA_ERROR_INVALID_VALUE, "memory is still mapped at " + Hex(mapping->first));
  }
  host.CheckUnused({address, size});
  for (const auto& mapping : left) host.memory.mappings.erase(mapping);
  host.memory.reservations.erase(reservation);
  return CUDA_SUCCESS;
}

CUresult MemCreate_v10020(CUmemGenericAllocationHandle* handle, size_t size,
                          const CUmemAllocationProp* properties, unsigned long long flags) {
  TheHost().CurrentContext();
  CUmemGenericAllocationHandle& result = Deref(handle);
  CheckGranular(0, size);
  Require(flags == 0, "the flags must be 0");
  Gpu& gpu = GpuOfProperties(properties);
  if (TheHost().driver.wsl2 && size > gpu.FreeBytes()) return CUDA_ERROR_NOT_READY;
  result = TheHost().physical.Add(std::make_shared<Physical>(gpu, size));
  return CUDA_SUCCESS;
}

CUresult MemRelease_v10020(CUmemGenericAllocationHandle handle) {
  TheHost().physical.Remove(handle);
  return CUDA_SUCCESS;
}

CUresult MemMap_v10020(CUdeviceptr address, size_t size, size_t offset,
                       CUmemGenericAllocationHandle handle, unsigned long long flags) {
  Host& host = TheHost();
  host.CurrentContext();
  auto physical = host.physical.Get(handle);
  CheckGranular(address, size);
  Require(offset == 0 && size == physical->size, "a handle must be mapped whole");
  Require(flags == 0, "the flags must be 0");
  const auto next = host.memory.reservations.upper_bound(address);
  Require(next != host.memory.reservations.begin() &&
              address + size <= std::prev(next)->first + std::prev(next)->second,
          "the range is not inside one reservation");
  Require(host.memory.Overlapping({address, size}).empty(), "the range is already mapped");
  ++physical->times_mapped;
  host.memory.mappings.emplace(address,
                               Mapping{Mapping::Kind::kVirtual, size, std::move(physical)});
  return CUDA_SUCCESS;
}

CUresult MemUnmap_v10020(CUdeviceptr address, size_t size) {
  Host& host = TheHost();
  host.CurrentContext();
  const auto found = WholeMappings({address, size});
  Require(found.size() == 1, "only one mapping a call is documented to work");
  host.CheckUnused({address, size});
  // Unlike other releases, a failed one leaves the memory usable: callers count on rolling back.
  if (host.ThisThread().doomed != CUDA_SUCCESS) {
    found.front()->second.abandoned = true;
  } else {
    host.memory.mappings.erase(found.front());
  }
  return CUDA_SUCCESS;
}

CUresult MemSetAccess_v10020(CUdeviceptr address, size_t size, const CUmemAccessDesc* grants,
                             size_t count) {
  Host& host = TheHost();
  host.CurrentContext();
  Require(grants != nullptr && count > 0, "there is no access descriptor");
  const auto found = WholeMappings({address, size});
  for (const CUmemAccessDesc& grant : std::span(grants, count)) {
    const Gpu& gpu = GpuAtLocation(grant.location);
    const Gpu& home = found.front()->second.physical->gpu;
    if (&gpu != &home && !gpu.IsPeerOf(home)) Refuse(CUDA_ERROR_INVALID_DEVICE);
    const std::uint64_t bit = gpu.Bit();
    const bool writes = grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    const bool reads = writes || grant.flags == CU_MEM_ACCESS_FLAGS_PROT_READ;
    if (!reads) host.CheckUnused({address, size});
    for (const auto& entry : found) {
      Mapping& mapping = entry->second;
      mapping.readers = reads ? mapping.readers | bit : mapping.readers & ~bit;
      mapping.writers = writes ? mapping.writers | bit : mapping.writers & ~bit;
    }
  }
  return CUDA_SUCCESS;
}

}  // namespace gpustream::sim
