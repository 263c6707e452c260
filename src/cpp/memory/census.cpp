#include "memory/census.hpp"

#include "memory/waiter.hpp"

namespace gpustream {

Census& Census::Get() {
  RefuseInForkedChild();
  static Census& census = *new Census;  // outlives static destructors
  return census;
}

void Census::Add(Heap& heap) {
  const std::lock_guard lock(mutex_);
  heaps_.push_back(&heap);
}

void Census::Remove(Heap& heap) {
  const std::lock_guard lock(mutex_);
  std::erase(heaps_, &heap);
}

void Census::Bury(std::unique_ptr<Heap> heap, Clearance clearance) {
  {
    const std::lock_guard lock(orphans_mutex_);
    orphans_.push_back({std::move(heap), std::move(clearance)});
  }
  DestroyClearedOrphans();
}

void Census::DestroyClearedOrphans() noexcept {
  std::list<Orphan> orphans;
  {
    const std::lock_guard lock(orphans_mutex_);
    orphans.swap(orphans_);
  }
  orphans.remove_if([](const Orphan& orphan) {
    try {
      orphan.clearance.Poll();
      return orphan.clearance.HasPassed();
    } catch (const DriverError& error) {
      return WorkWillNeverRun(error);
    } catch (const std::exception&) {
      return false;
    }
  });
  const std::lock_guard lock(orphans_mutex_);
  orphans_.splice(orphans_.end(), orphans);
}

std::size_t Census::ReservedOnGpu(const Context& context) {
  const std::lock_guard lock(mutex_);
  std::size_t bytes = 0;
  for (Heap* heap : heaps_) {
    if (&heap->context().primary() == &context.primary())
      bytes += heap->counters().reserved_bytes.get();
  }
  return bytes;
}

void Census::ReclaimFor(const Heap& heap) {
  DestroyClearedOrphans();
  const std::lock_guard census_lock(mutex_);
  for (Heap* other : heaps_) {
    if (other == &heap || &other->context().primary() != &heap.context().primary()) continue;
    const PagesLock lock(*other);
    if (!other->pages().growing()) continue;
    other->WithdrawIdlePages();
    other->ReleaseCleared();
  }
}

}  // namespace gpustream
