// Letting go of core objects. Destroying one can block, so it never happens with the GIL.
#pragma once

#include <memory>
#include <utility>

#include "bindings/gil.hpp"
#include "stream/releases.hpp"

namespace gpustream::bindings {

// For an object whose destructor waits for queued work. Ctrl-C ends the wait, and its exception is
// raised as soon as Python code runs again.
void DropAfterWork(GpuKey gpu, std::shared_ptr<void> owner) noexcept;

inline void Drop(std::shared_ptr<Context>& context) noexcept {
  if (context.use_count() != 1) return context.reset();
  const GpuKey gpu = GpuKey::Of(*context);
  DropAfterWork(gpu, std::move(context));
}

template <typename T>
[[gnu::noinline]] void Drop(std::shared_ptr<T>& owner) noexcept {
  std::shared_ptr<T> taken = std::move(owner);
  // Getting the GIL back can take a switch interval, so a reference that is not the last keeps it.
  if (!taken || (kHasGil && taken.use_count() != 1)) return;
  std::shared_ptr<Context> context;
  if constexpr (requires { taken->context(); }) context = taken->context();
  {
    const BrieflyWithoutGil released;
    taken.reset();
  }
  Drop(context);
}

}  // namespace gpustream::bindings
