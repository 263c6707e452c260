// Waiting on the host. The driver's own waits cannot be interrupted, so the core polls.
#pragma once

#include <chrono>

#include "driver/errors.hpp"

namespace gpustream {

// Called now and then during this thread's waits; it ends a wait by throwing. It may run any code,
// a signal handler that calls back into the core included, so never wait while holding a lock.
using InterruptCheck = void (*)();

// Sets this thread's check for a while. Null makes waits uninterruptible, as destructors need.
class InterruptScope {
 public:
  explicit InterruptScope(InterruptCheck check) noexcept;
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  InterruptCheck outer_;
};

// For a wait that sleeps by other means: call CheckInterrupt this often.
inline constexpr std::chrono::milliseconds kInterruptPeriod{50};
void CheckInterrupt();

// When a wait gives up, with TimeoutError.
using Deadline = std::chrono::steady_clock::time_point;
inline constexpr Deadline kNever = Deadline::max();

// The pauses between polls: none at first, then sleeps that add at most about 2% to the wait.
class Backoff {
 public:
  Backoff() = default;
  explicit Backoff(Deadline deadline) noexcept : deadline_(deadline) {}

  void Pause();

 private:
  Deadline deadline_ = kNever;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point last_check_ = start_;
};

template <typename Predicate>
void WaitUntil(Predicate&& is_over, Deadline deadline = kNever) {
  if (is_over()) return;
  Backoff backoff(deadline);
  while (!is_over()) backoff.Pause();
}

// The wait before memory is let go: uninterruptible, and a failed query is reported and tried once
// more. A query that keeps failing means that the work will never run.
template <typename Predicate>
void WaitBeforeRelease(Predicate&& is_over) noexcept {
  const InterruptScope uninterruptible(nullptr);
  const auto wait = [&] { WaitUntil(is_over); };
  if (!CleanUp(wait)) CleanUp(wait);
}

}  // namespace gpustream
