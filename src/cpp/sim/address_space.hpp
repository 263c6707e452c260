// Unified addressing: which memory lies behind an address, and who may touch it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "sim/sparse_bytes.hpp"

namespace gpustream::sim {

struct Context;
struct Gpu;

constexpr std::uint64_t kGranularityBytes = 2 << 20;

constexpr std::uint64_t RoundUp(std::uint64_t value, std::uint64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

struct Range {
  std::uint64_t address = 0;
  std::uint64_t size = 0;

  std::uint64_t End() const { return address + size; }
  bool Overlaps(const Range& other) const { return address < other.End() && other.address < End(); }
};

// Memory taken from a GPU for as long as a handle or a mapping refers to it.
struct Physical {
  Physical(Gpu& gpu, std::uint64_t size);
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  Gpu& gpu;
  const std::uint64_t size;
  SparseBytes bytes;
  std::uint64_t times_mapped = 0;
};

struct Mapping {
  enum class Kind : std::uint8_t { kVirtual, kAllocated, kPinned };

  Kind kind;
  std::uint64_t size;
  std::shared_ptr<Physical> physical = nullptr;  // null for pinned memory
  std::shared_ptr<Context> owner = nullptr;      // null for virtual memory, which has none
  std::uint64_t readers = 0;                     // a bit for each GPU
  std::uint64_t writers = 0;
  bool abandoned = false;  // its unmap was made to fail, so leaving it is not the caller's fault
};

class AddressSpace {
 public:
  using Mappings = std::map<std::uint64_t, Mapping>;

  // Device addresses lie above all of the host's, so the CPU cannot read one by mistake.
  static bool IsDevice(std::uint64_t address) { return address >= kDeviceBase; }

  // Addresses that were never used before, with unused ones on both sides.
  std::uint64_t NewAddress(std::uint64_t size, std::uint64_t alignment);

  // The mappings that lie wholly or partly in `range`.
  std::vector<Mappings::iterator> Overlapping(Range range);
  // The same, but refuses a range with a hole in it.
  std::vector<Mappings::iterator> Covering(Range range);
  // Refuses unless work on `gpu` may touch all of `range`.
  void CheckAccess(Range range, const Gpu& gpu, bool write);

  void Write(std::uint64_t address, const Run& run);
  void Copy(std::uint64_t target, Range source);

  Mappings mappings;
  std::map<std::uint64_t, std::uint64_t> reservations;      // sizes by address
  std::uint64_t reservable_bytes = std::uint64_t{1} << 47;  // what a process has on x86-64

 private:
  static constexpr std::uint64_t kDeviceBase = std::uint64_t{1} << 52;

  std::uint64_t next_address_ = kDeviceBase;
};

// Addresses and handles are numbers here and pointers in CUDA's interface.
template <typename Pointer = void*>
Pointer AsPointer(std::uint64_t number) {
  return reinterpret_cast<Pointer>(number);  // NOLINT(performance-no-int-to-ptr)
}

inline std::uint64_t AsNumber(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

}  // namespace gpustream::sim
