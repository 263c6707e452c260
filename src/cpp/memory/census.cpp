#include "memory/census.hpp"

#include <chrono>
#include <thread>

#include "memory/waiter.hpp"

namespace gpustream {
namespace {

// Each look takes a heap's lock, which sends an allocation that meets it down the slow path.
constexpr std::chrono::milliseconds kSweepPeriod{10};

}  // namespace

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

std::size_t Census::SumOnGpu(const Context& context, Counter Counters::* figure) {
  const std::shared_lock lock(mutex_);
  std::size_t bytes = 0;
  for (Heap* heap : heaps_) {
    if (&heap->context().primary() == &context.primary()) bytes += (heap->counters().*figure).get();
  }
  return bytes;
}

void Census::ReclaimFor(const Heap& heap) {
  DestroyClearedOrphans();
  ReleaseClearedSurplus();
  const std::shared_lock census_lock(mutex_);
  for (Heap* other : heaps_) {
    if (other == &heap || &other->context().primary() != &heap.context().primary()) continue;
    if (!other->pages().growing()) continue;
    const PagesLock lock(*other);
    other->WithdrawIdlePages();
    other->ReleaseCleared();
  }
}

bool Census::ReleaseClearedSurplus() {
  const std::shared_lock census_lock(mutex_);
  bool any_left = false;
  for (Heap* heap : heaps_) {
    if (heap->counters().surplus_bytes.get() == 0) continue;
    const PagesLock lock(*heap);
    try {
      heap->ReleaseClearedSurplus();
      any_left = any_left || heap->pages().surplus() > 0;
    } catch (const DriverError& error) {  // it may be another GPU's, so it is not the caller's
      any_left = any_left || !WorkWillNeverRun(error);
    }
  }
  return any_left;
}

void Census::SweepInBackground() noexcept {
  if (!sweeps || sweeps_asked_++ > 0) return;
  const auto sweep = [this] {
    for (int served = 1; served > 0; served = (sweeps_asked_ -= served)) {
      CleanUp([this] {
        do {
          std::this_thread::sleep_for(kSweepPeriod);
        } while (ReleaseClearedSurplus());
      });
    }
  };
  if (!CleanUp([&] { std::thread(sweep).detach(); })) sweeps_asked_ = 0;
}

}  // namespace gpustream
