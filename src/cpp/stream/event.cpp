#include "stream/event.hpp"

#include <utility>

namespace gpustream {

GpuEvent::GpuEvent(std::shared_ptr<Context> context, bool timing)
    : context_(std::move(context)),
      handle_(context_->CreateEvent(timing ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING)),
      timing_(timing) {}

GpuEvent::~GpuEvent() {
  CleanUp([this] { Destroy(); });
}

void GpuEvent::Destroy() {
  if (handle_ == nullptr) return;
  const ContextScope scope(*context_, std::nothrow);
  context_->driver().EventDestroy(std::exchange(handle_, nullptr));
}

void GpuEvent::Synchronize(Deadline deadline) const {
  WaitUntil([this] { return IsDone(); }, deadline);
}

float GpuEvent::ElapsedMs(const GpuEvent& later) const {
  if (!timing_ || !later.timing_) {
    throw ConfigError("elapsed time needs two events made with timing=True");
  }
  if (!context_->IsSameAs(*later.context_)) {
    throw ConfigError("elapsed time needs two events of one GPU and SM partition");
  }
  const ContextScope scope(*context_);
  const auto& elapsed_time = context_->driver().EventElapsedTime;
  float elapsed_ms = 0;
  const CUresult result = elapsed_time.Try(&elapsed_ms, handle_, later.handle_);
  if (result == CUDA_ERROR_NOT_READY || result == CUDA_ERROR_INVALID_HANDLE) {
    throw DriverError(result == CUDA_ERROR_NOT_READY
                          ? "an event has not finished: call synchronize() on it first"
                          : "an event was never recorded: pass it to Stream.record() first",
                      result, "cuEventElapsedTime");
  }
  elapsed_time.Check(result);
  return elapsed_ms;
}

}  // namespace gpustream
