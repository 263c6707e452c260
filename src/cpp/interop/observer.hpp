// How Python learns of what a library asks for from C++, and how its GIL is let go meanwhile.
#pragma once

#include <atomic>

#include "memory/allocator.hpp"

namespace gpustream {

// Null while no device is traced.
inline std::atomic<void (*)(const Allocator&, CUdeviceptr) noexcept> allocation_observer = nullptr;
inline std::atomic<void (*)(const OutOfMemoryError&) noexcept> refusal_observer = nullptr;

// Runs `call(argument)`, and lets go of the GIL meanwhile if this thread has it.
inline std::atomic<void (*)(void (*call)(void*), void* argument)> gil_releaser = nullptr;

// For what may wait for a heap's lock, since a library may call us with the GIL. Never under a lock
// that a Python thread may wait for, as PyTorch's allocator's is: the GIL would not come back.
template <typename Call>
void CallWithoutGil(Call call) {
  const auto releaser = gil_releaser.load(std::memory_order_relaxed);
  if (releaser == nullptr) return call();
  releaser([](void* argument) { (*static_cast<Call*>(argument))(); }, &call);
}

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
