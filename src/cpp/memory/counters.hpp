// A heap's statistics, which any thread may read without its lock.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "memory/allocator.hpp"

namespace gpustream {

// It has one writer at a time, so adding needs no atomic instruction.
class Counter {
 public:
  std::uint64_t get() const noexcept { return value_.load(std::memory_order_relaxed); }
  void Set(std::uint64_t value) noexcept { value_.store(value, std::memory_order_relaxed); }
  void Add(std::uint64_t amount) noexcept { Set(get() + amount); }
  void Subtract(std::uint64_t amount) noexcept { Set(get() - amount); }
  void RaiseTo(std::uint64_t value) noexcept { Set(std::max(get(), value)); }

 private:
  std::atomic<std::uint64_t> value_ = 0;
};

struct Counters {
  Counter limit_bytes;
  Counter in_use_bytes;
  Counter reserved_bytes;
  Counter peak_in_use_bytes;
  Counter peak_reserved_bytes;
  Counter allocations;
  Counter remaps;
  Counter refusals;
  Counter surplus_bytes;
  Counter swapped_bytes;
  Counter swap_outs;

  // The figures may be from moments apart, but keep their order: in use, reserved, peak.
  MemoryStats Read() const noexcept {
    MemoryStats stats;
    stats.limit_bytes = limit_bytes.get();
    stats.reserved_bytes = std::min(reserved_bytes.get(), stats.limit_bytes);
    stats.swapped_bytes = swapped_bytes.get();
    stats.swap_outs = swap_outs.get();
    stats.in_use_bytes = std::min(in_use_bytes.get(), stats.reserved_bytes + stats.swapped_bytes);
    stats.peak_in_use_bytes = std::max(peak_in_use_bytes.get(), stats.in_use_bytes);
    stats.peak_reserved_bytes =
        std::max({peak_reserved_bytes.get(), stats.reserved_bytes, stats.peak_in_use_bytes});
    stats.allocations = allocations.get();
    stats.remaps = remaps.get();
    stats.refusals = refusals.get();
    stats.surplus_bytes = surplus_bytes.get();
    return stats;
  }
};

}  // namespace gpustream
