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

  std::size_t reserved_bytes() const noexcept {
    return first_.pages().reserved() + (second_ != nullptr ? second_->pages().reserved() : 0);
  }

 private:
  Heap& first_;
  PagesLock first_lock_;
  Heap* second_;
  std::optional<PagesLock> second_lock_;
};

}  // namespace gpustream
