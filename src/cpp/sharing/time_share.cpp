#include "sharing/time_share.hpp"

#include <algorithm>

namespace gpustream {
namespace {

using namespace std::chrono_literals;
using std::chrono::nanoseconds;

// The advance is what this much running earns: 27 ms at a share of a tenth.
constexpr auto kAdvanceRunTime = 3ms;
// Nobody saw the first step begin, so it counts as this long.
constexpr auto kFirstStep = 25ms;
// A pause that overran by more was a stopped process, which must not go unpaced for long after it.
constexpr auto kLongestOverrun = 1s;

// In floating point, since a small share earns more than an integer holds.
auto EarnedBy(std::chrono::duration<double, std::nano> running, double min_share) {
  return running * (1 - min_share) / min_share;
}

nanoseconds UpToOnePause(std::chrono::duration<double, std::nano> time, PauseLimits limits) {
  return time < limits.max_wait ? std::chrono::round<nanoseconds>(time) : limits.max_wait;
}

}  // namespace

nanoseconds ShortestPause(PauseLimits limits) {
  if (limits.min_share == 0) return {};
  return UpToOnePause(EarnedBy(kAdvanceRunTime, limits.min_share), limits) / 2;
}

nanoseconds TimeShare::Book(nanoseconds now, bool was_held, PauseLimits limits) {
  const std::lock_guard lock(mutex_);
  const Nanoseconds elapsed = AdvanceTo(now);
  if (limits.min_share == 0) return limits.max_wait;
  if (limits.min_share == 1) return {};

  if (was_held) {
    held_ += elapsed;
    balance_ -= elapsed;
  } else {
    balance_ += EarnedBy(elapsed, limits.min_share);
  }
  const Nanoseconds advance = EarnedBy(kAdvanceRunTime, limits.min_share);
  balance_ = std::clamp<Nanoseconds>(balance_, -advance - kLongestOverrun, limits.max_wait);
  return UpToOnePause(std::max({balance_, advance - held_, Nanoseconds{}}), limits);
}

void TimeShare::Skip(nanoseconds now) {
  const std::lock_guard lock(mutex_);
  AdvanceTo(now);
}

void TimeShare::NoteQuiet() {
  const std::lock_guard lock(mutex_);
  if (balance_ >= Nanoseconds{}) balance_ = held_ = {};
}

TimeShare::Nanoseconds TimeShare::AdvanceTo(nanoseconds now) {
  // Another thread may have booked a later time already, and no moment is to count twice.
  const nanoseconds from = booked_until_.value_or(now - kFirstStep);
  booked_until_ = std::max(from, now);
  return *booked_until_ - from;
}

}  // namespace gpustream
