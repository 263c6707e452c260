// How long a paced job may be held, if it is to keep its share of the time.
#pragma once

#include <algorithm>
#include <chrono>
#include <mutex>
#include <optional>

namespace gpustream {

struct PauseLimits {
  std::chrono::nanoseconds max_wait;  // in one pause
  double min_share;                   // from 0 to 1
};

// A pause is not begun for this long or less. One after every tiny step would keep a core polling,
// and would empty the job's queue each time.
std::chrono::nanoseconds ShortestPause(PauseLimits limits);

// Time in which the job is free to run earns time for which it may be held. It may also be held a
// little in advance, so that a lone short request gets a quiet GPU however short the last step was.
// There is no second advance until the first is paid back and a moment without urgent work has
// come.
//
// It has no clock of its own. Every method may be called from any thread.
class TimeShare {
 public:
  // Books the time since the last call, and returns how much longer the job may be held.
  std::chrono::nanoseconds Book(std::chrono::nanoseconds now, bool was_held, PauseLimits limits);
  // The time since the last call counts neither way.
  void Skip(std::chrono::nanoseconds now);
  // There is no urgent work. What was earned lapses, so a quiet hour cannot pay for a long stop.
  void NoteQuiet();

 private:
  using Nanoseconds = std::chrono::duration<double, std::nano>;

  // With the mutex held. Returns the time since the last call.
  Nanoseconds AdvanceTo(std::chrono::nanoseconds now);

  std::mutex mutex_;
  std::optional<std::chrono::nanoseconds> booked_until_;
  Nanoseconds balance_{};  // earned, less held
  Nanoseconds held_{};     // since the advance was last renewed
};

// The wait between two steps of a job, for a caller with a loop and a clock of its own. All pauses
// that are booked in one TimeShare use one clock.
class Pause {
 public:
  Pause(TimeShare& share, PauseLimits limits) noexcept : share_(share), limits_(limits) {}

  // Whether the next step may be queued. It never blocks. The three functions tell whether the
  // job's queue is short enough, whether another has urgent work, and whether the queue is empty.
  bool IsOver(std::chrono::nanoseconds now, auto has_room, auto must_give_way, auto is_idle) {
    const std::chrono::nanoseconds allowed = share_.Book(now, is_held_, limits_);
    // Room first: urgent work that arrives during that wait must still be seen.
    if (!deadline_ && !has_room()) return false;
    if (now >= deadline_.value_or(now + limits_.max_wait)) return true;
    if (!must_give_way()) {
      share_.NoteQuiet();
      return true;
    }
    if (!deadline_) {
      if (allowed <= ShortestPause(limits_)) return true;
      deadline_ = now + limits_.max_wait;
    }
    // While its own steps are on the GPU the job is running, though its thread waits here.
    is_held_ = is_idle();
    if (is_held_) deadline_ = std::min(*deadline_, now + allowed);
    return now >= *deadline_;
  }

  // When it stops giving way, once it has begun to.
  std::optional<std::chrono::nanoseconds> deadline() const noexcept { return deadline_; }

 private:
  TimeShare& share_;
  PauseLimits limits_;
  bool is_held_ = false;
  std::optional<std::chrono::nanoseconds> deadline_;
};

}  // namespace gpustream
