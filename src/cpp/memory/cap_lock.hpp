#pragma once

#include <optional>

#include "memory/swap/swappable.hpp"
#include "memory/waiter.hpp"

namespace gpustream {

// Locks a device's heaps over work that may add pages, and gives each what the other leaves of the
// cap.
class Allocator::CapLock {
 public:
  explicit CapLock(const Allocator& allocator) noexcept
      : first_(*allocator.heap_), first_lock_(first_), second_(allocator.second_heap()) {
    if (second_ == nullptr) return;
    second_lock_.emplace(*second_);
    first_.set_aside(second_->pages().reserved());
    second_->set_limit(first_.counters().limit_bytes.get() - first_.pages().reserved());
  }

  // The second heap keeps the peak of both, so that the first's shows what blocks need beside a
  // model.
  void NotePeak() const noexcept {
    if (second_ == nullptr) return;
    second_->counters().peak_reserved_bytes.RaiseTo(first_.pages().reserved() +
                                                    second_->pages().reserved());
  }

 private:
  Heap& first_;
  PagesLock first_lock_;
  Heap* second_;
  std::optional<PagesLock> second_lock_;
};

}  // namespace gpustream
