// How Python learns of allocations and refusals that a library asked for from C++.
#pragma once

#include <atomic>

#include "memory/allocator.hpp"

namespace gpustream {

// Null while no device is traced.
inline std::atomic<void (*)(const Allocator&, CUdeviceptr) noexcept> allocation_observer = nullptr;
inline std::atomic<void (*)(const OutOfMemoryError&) noexcept> refusal_observer = nullptr;

// For a traced device this takes the GIL, so hold no lock that a Python thread may wait for.
inline void NoteAllocation(const Allocator& allocator, CUdeviceptr address) noexcept {
  if (const auto observer = allocation_observer.load(std::memory_order_relaxed)) [[unlikely]] {
    observer(allocator, address);
  }
}

// May be called under any lock.
inline void NoteRefusal(const OutOfMemoryError& error) noexcept {
  if (const auto observer = refusal_observer.load()) observer(error);
}

}  // namespace gpustream
