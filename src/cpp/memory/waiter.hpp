#pragma once

#include <algorithm>
#include <mutex>
#include <utility>

#include "memory/heap.hpp"

namespace gpustream {

// A thread that may withhold a heap's pages and wait for the work on them. Use it without the lock.
class Waiter {
 public:
  explicit Waiter(Heap& heap) noexcept : heap_(heap) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

  ~Waiter() {
    if (!joined_ || InForkedChild()) return;
    const std::lock_guard lock(heap_.lock);
    work_.clear();
    CleanUp([this] { heap_.RemoveWaiter(); });
  }

  // Call it under the lock. Returns whether there is anything to wait for.
  bool Expect(Tickets work) noexcept {
    work_ = std::move(work);
    if (!work_.empty() && !std::exchange(joined_, true)) heap_.AddWaiter();
    return !work_.empty();
  }

  void WaitForAll() const { Wait(work_.size()); }
  // One stream's progress may be enough, and another may never make any.
  void WaitForAny() const { Wait(std::min<std::size_t>(work_.size(), 1)); }

 private:
  void Wait(std::size_t count) const {
    WaitUntil([&] {
      RefuseInForkedChild();
      const std::lock_guard lock(heap_.lock);
      for (const Ticket& ticket : work_) ticket.lane->Poll();
      return std::cmp_greater_equal(std::ranges::count_if(work_, &Ticket::HasPassed), count);
    });
  }

  Heap& heap_;
  Tickets work_;
  bool joined_ = false;
};

}  // namespace gpustream
