#pragma once

#include <memory>

#include "driver/context.hpp"
#include "stream/wait.hpp"

namespace gpustream {

// A point in a stream's work. Until it is first recorded it counts as done.
class GpuEvent {
 public:
  // It can be recorded on streams of `context`, and waited for anywhere.
  explicit GpuEvent(std::shared_ptr<Context> context, bool timing = false);
  GpuEvent(const GpuEvent&) = delete;
  GpuEvent& operator=(const GpuEvent&) = delete;
  ~GpuEvent();

  // Releases the event now, to learn of a failure. A second call does nothing.
  void Destroy();

  CUevent handle() const noexcept { return handle_; }
  const std::shared_ptr<Context>& context() const noexcept { return context_; }

  // Never blocks. Throws if the work failed.
  bool IsDone() const {
    const ContextScope scope(*context_);
    return context_->driver().EventQuery.IsReady(handle_);
  }

  // Blocks the host.
  void Synchronize(Deadline deadline = kNever) const;

  // Both events must have timing and be done.
  float ElapsedMs(const GpuEvent& later) const;

 private:
  std::shared_ptr<Context> context_;
  CUevent handle_;
  bool timing_;
};

}  // namespace gpustream
