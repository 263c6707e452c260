#include "stream/event_waits.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <system_error>
#include <thread>

namespace gpustream {
namespace {

// Polls each wait at intervals that grow with its age. So a short wait is seen to end promptly,
// however many long ones there are.
class Poller {
 public:
  static Poller& Get() {
    RefuseInForkedChild();
    static Poller& poller = *new Poller;  // its thread outlives static destructors
    return poller;
  }

  void Watch(std::weak_ptr<EventWaits> waits, EventWaits::Key key) {
    const Time now = std::chrono::steady_clock::now();
    const std::lock_guard lock(mutex_);
    if (!running_) std::thread([this] { Run(); }).detach();
    running_ = true;
    young_.emplace(now, Watched{std::move(waits), key, now});
    changed_.notify_one();
  }

 private:
  using Time = std::chrono::steady_clock::time_point;
  using Interval = std::chrono::nanoseconds;

  struct Watched {
    std::weak_ptr<EventWaits> waits;
    EventWaits::Key key;
    Time since;
  };

  using ByNextPoll = std::multimap<Time, Watched>;

  static constexpr Interval kYouth = std::chrono::milliseconds(30);
  static constexpr int kAgeOverInterval = 32;
  static constexpr Interval kShortest = std::chrono::microseconds(20);
  static constexpr Interval kLongest = std::chrono::milliseconds(1);
  // A query takes about 1 us, so many old waits keep the driver busy for a tenth of the time.
  static constexpr Interval kLongestPerWait = std::chrono::microseconds(10);
  static constexpr std::chrono::seconds kIdleLife{1};

  void Run() noexcept {
    std::unique_lock lock(mutex_);
    const auto has_waits = [this] { return !young_.empty() || !old_.empty(); };
    while (changed_.wait_for(lock, kIdleLife, has_waits)) {
      PollFirstIfDue(young_, lock);
      PollFirstIfDue(old_, lock);
      const Time due = std::min(FirstDue(young_), FirstDue(old_));
      if (has_waits() && std::chrono::steady_clock::now() < due) changed_.wait_until(lock, due);
    }
    running_ = false;
  }

  static Time FirstDue(const ByNextPoll& waits) {
    return waits.empty() ? Time::max() : waits.begin()->first;
  }

  void PollFirstIfDue(ByNextPoll& waits, std::unique_lock<std::mutex>& lock) {
    const Time now = std::chrono::steady_clock::now();
    if (now < FirstDue(waits)) return;
    auto next = waits.extract(waits.begin());
    lock.unlock();
    const bool goes_on = PollOnce(next.mapped());
    lock.lock();
    if (!goes_on) return;
    const Interval age = now - next.mapped().since;
    next.key() = now + IntervalAt(age);
    (age < kYouth ? young_ : old_).insert(std::move(next));
  }

  static bool PollOnce(const Watched& watched) {
    const std::shared_ptr<EventWaits> waits = watched.waits.lock();
    return waits && waits->Poll(watched.key);
  }

  Interval IntervalAt(Interval age) const {
    const Interval longest = std::max(kLongest, kLongestPerWait * std::ssize(old_));
    return std::clamp(age / kAgeOverInterval, kShortest, longest);
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  // They take turns, so that a backlog of old waits does not hold up a new one.
  ByNextPoll young_;
  ByNextPoll old_;
  bool running_ = false;
};

}  // namespace

EventWaits::EventWaits() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (descriptor_ < 0) {
    throw Error("an event cannot be awaited: " + std::generic_category().message(errno));
  }
}

EventWaits::~EventWaits() { close(descriptor_); }

EventWaits::Key EventWaits::Add(std::shared_ptr<GpuEvent> event) {
  std::unique_lock lock(mutex_);
  const Key key = next_key_++;
  events_.emplace(key, std::move(event));
  lock.unlock();
  Poller::Get().Watch(weak_from_this(), key);
  return key;
}

std::shared_ptr<GpuEvent> EventWaits::Remove(Key key) {
  const std::lock_guard lock(mutex_);
  auto removed = events_.extract(key);
  return removed ? std::move(removed.mapped()) : nullptr;
}

std::vector<EventWaits::Ended> EventWaits::TakeEnded() {
  eventfd_t count = 0;
  eventfd_read(descriptor_, &count);
  const std::lock_guard lock(mutex_);
  return std::exchange(ended_, {});
}

bool EventWaits::Poll(Key key) {
  std::unique_lock lock(mutex_);
  const auto found = events_.find(key);
  if (found == events_.end()) return false;
  std::shared_ptr<GpuEvent> event = found->second;
  lock.unlock();

  std::exception_ptr failure;
  try {
    if (!event->IsDone()) return true;
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  event.reset();  // before the loop wakes, so that the last reference is not this thread's
  lock.lock();
  ended_.push_back({key, std::move(failure)});
  const bool is_first = ended_.size() == 1;
  lock.unlock();
  if (is_first) eventfd_write(descriptor_, 1);
  return false;
}

}  // namespace gpustream
