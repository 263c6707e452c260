#pragma once

#include <atomic>

#include "stream/wait.hpp"

namespace gpustream {

// Unlocking is a plain store, where a mutex needs a second atomic exchange. That is a quarter of
// the cost of an allocation. A thread that finds it taken yields and then sleeps.
class SpinLock {
 public:
  bool try_lock() noexcept { return !taken_.exchange(true, std::memory_order_acquire); }
  void lock() noexcept {
    lock_unless([] { return false; });
  }
  // Returns false, without the lock, once `done_without` has returned true.
  template <typename Predicate>
  bool lock_unless(Predicate done_without) noexcept {
    if (try_lock()) [[likely]] {
      return true;
    }
    return Contend(done_without);
  }
  void unlock() noexcept { taken_.store(false, std::memory_order_release); }

 private:
  template <typename Predicate>
  [[gnu::noinline]] bool Contend(Predicate done_without) noexcept {
    const InterruptScope uninterruptible(nullptr);
    bool locked = false;
    WaitUntil([&] {
      locked = !taken_.load(std::memory_order_relaxed) && try_lock();
      return locked || done_without();
    });
    return locked;
  }

  std::atomic<bool> taken_ = false;
};

}  // namespace gpustream
