#include "stream/wait.hpp"

#include <algorithm>
#include <thread>
#include <utility>

namespace gpustream {
namespace {

using std::chrono::milliseconds;

// The shortest sleep takes about 60 us, which a short request would feel.
constexpr milliseconds kSpinTime{5};
constexpr milliseconds kLongestSleep{1};

thread_local InterruptCheck interrupt_check = nullptr;

}  // namespace

InterruptScope::InterruptScope(InterruptCheck check) noexcept
    : outer_(std::exchange(interrupt_check, check)) {}

InterruptScope::~InterruptScope() { interrupt_check = outer_; }

void CheckInterrupt() {
  if (interrupt_check != nullptr) interrupt_check();
}

void Backoff::Pause() {
  const auto now = std::chrono::steady_clock::now();
  if (now >= deadline_) throw TimeoutError("the queued work has not finished in time");
  const auto waited = now - start_;
  if (waited < kSpinTime) {
    std::this_thread::yield();
    return;
  }
  if (now - last_check_ >= kInterruptPeriod) {
    last_check_ = now;
    CheckInterrupt();
  }
  std::this_thread::sleep_for(std::min<std::chrono::nanoseconds>(waited / 128, kLongestSleep));
}

}  // namespace gpustream
