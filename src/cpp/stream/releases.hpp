// Releases that a person can stop waiting for.
//
// Releasing memory or a context waits for queued work, partly in destructors and partly inside the
// driver, and neither can be interrupted. So a release runs on a thread of its own and the caller
// waits for that. If the wait is interrupted, the release is left running.
#pragma once

#include <functional>

#include "driver/context.hpp"

namespace gpustream {

// Names a GPU without keeping its context alive.
struct GpuKey {
  const Driver* driver;
  int ordinal;

  static GpuKey Of(const Context& context) noexcept {
    return {&context.driver(), context.ordinal()};
  }
  bool operator==(const GpuKey&) const = default;
};

// Runs `release` and destroys it, and throws what it threw. While an earlier release on the GPU is
// left running, this one is too: one Ctrl-C is enough for all that the same work holds up.
void RunRelease(GpuKey gpu, std::function<void()> release);

// Starts `release` and leaves it running.
void LeaveRunning(GpuKey gpu, std::function<void()> release);

// Blocks until no release on the GPU is left running.
void WaitForReleases(GpuKey gpu);

}  // namespace gpustream
