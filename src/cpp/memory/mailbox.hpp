#pragma once

#include <atomic>

#include "memory/blocks.hpp"

namespace gpustream {

// Where frees are left while a heap's lock is held over slow work. The holder carries them out
// before it unlocks, so whoever gets the lock next finds them done.
class Mailbox {
 public:
  void Open() noexcept { latest_.store(nullptr, std::memory_order_relaxed); }

  // False if it is shut.
  bool Post(Block* block) noexcept {
    Block* latest = latest_.load(std::memory_order_relaxed);
    do {
      if (latest == &shut_) return false;
      block->previous = latest;
    } while (!latest_.compare_exchange_weak(latest, block, std::memory_order_release,
                                            std::memory_order_relaxed));
    return true;
  }

  // Returns the blocks, linked by `previous`.
  Block* Shut() noexcept { return latest_.exchange(&shut_, std::memory_order_acquire); }

 private:
  static inline Block shut_;
  std::atomic<Block*> latest_ = &shut_;
};

}  // namespace gpustream
