#include "sim/address_space.hpp"

#include <algorithm>
#include <iterator>

#include "sim/host.hpp"
#include "sim/refusal.hpp"

namespace gpustream::sim {

Physical::Physical(Gpu& gpu, std::uint64_t size) : gpu(gpu), size(size), bytes(size) {
  if (size > gpu.FreeBytes()) Refuse(CUDA_ERROR_OUT_OF_MEMORY);
  gpu.used_bytes += size;
  gpu.TellNeighbours();
}

Physical::~Physical() {
  gpu.used_bytes -= size;
  gpu.TellNeighbours();
}

std::uint64_t AddressSpace::NewAddress(std::uint64_t size, std::uint64_t alignment) {
  const std::uint64_t address = RoundUp(next_address_ + 1, alignment);
  next_address_ = address + size;
  return address;
}

std::vector<AddressSpace::Mappings::iterator> AddressSpace::Overlapping(Range range) {
  Require(range.End() >= range.address, "the range runs past the end of the address space");
  auto next = mappings.upper_bound(range.address);
  if (next != mappings.begin()) --next;
  std::vector<Mappings::iterator> found;
  for (; next != mappings.end() && next->first < range.End(); ++next) {
    if (range.Overlaps({next->first, next->second.size})) found.push_back(next);
  }
  return found;
}

std::vector<AddressSpace::Mappings::iterator> AddressSpace::Covering(Range range) {
  auto found = Overlapping(range);
  std::uint64_t covered_to = range.address;
  for (const auto& mapping : found) {
    if (mapping->first > covered_to) break;
    covered_to = mapping->first + mapping->second.size;
  }
  if (covered_to < range.End()) {
    Misuse(CUDA_ERROR_INVALID_VALUE, "no memory is mapped at " + Hex(covered_to));
  }
  return found;
}

void AddressSpace::CheckAccess(Range range, const Gpu& gpu, bool write) {
  for (const auto& found : Covering(range)) {
    const auto& [address, mapping] = *found;
    if (mapping.owner && !mapping.owner->alive) {
      Misuse(CUDA_ERROR_INVALID_VALUE, "the memory at " + Hex(address) + " went with its context");
    }
    if (mapping.kind != Mapping::Kind::kVirtual) continue;
    if (((write ? mapping.writers : mapping.readers) & gpu.Bit()) == 0) {
      Misuse(CUDA_ERROR_INVALID_VALUE, "cuMemSetAccess has not let GPU " +
                                           std::to_string(gpu.ordinal) +
                                           (write ? " write " : " read ") + Hex(address));
    }
  }
}

void AddressSpace::Write(std::uint64_t address, const Run& run) {
  if (!IsDevice(address)) return run.CopyTo(AsPointer(address));
  for (const auto& found : Covering({address, run.size})) {
    const auto& [base, mapping] = *found;
    const std::uint64_t start = std::max(address, base);
    const std::uint64_t end = std::min(address + run.size, base + mapping.size);
    mapping.physical->bytes.Write(start - base, run.Slice(start - address, end - start));
  }
}

void AddressSpace::Copy(std::uint64_t target, Range source) {
  if (!IsDevice(source.address)) {
    return Write(target, Run::CopyOf(AsPointer(source.address), source.size));
  }
  std::vector<Run> runs;
  for (const auto& found : Covering(source)) {
    const auto& [base, mapping] = *found;
    const std::uint64_t start = std::max(source.address, base);
    const std::uint64_t end = std::min(source.End(), base + mapping.size);
    mapping.physical->bytes.Read(start - base, end - start, runs);
  }
  for (const Run& run : runs) {
    Write(target, run);
    target += run.size;
  }
}

}  // namespace gpustream::sim
