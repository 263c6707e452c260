#include "memory/census.hpp"

#include <chrono>
#include <cstdlib>
#include <thread>

#include "memory/waiter.hpp"

namespace gpustream {
namespace {

// Sweeps are far apart, since an allocation that finds its heap's lock held takes the slow path.
constexpr std::chrono::milliseconds kSweepPeriod{10};
// A turn is about a millisecond of driver calls. The pause lets a waiting thread take the lock.
constexpr std::size_t kPagesInATurn = 16;
constexpr std::chrono::microseconds kBetweenTurns{100};

// Repeats `turn` under a heap's lock while it returns true. The heap's own device did not ask for
// this work, so its allocations get the lock between turns.
template <typename Turn>
void TakeTurns(Heap& heap, Turn turn) {
  for (;; std::this_thread::sleep_for(kBetweenTurns)) {
    const PagesLock lock(heap);
    if (!turn()) return;
  }
}

// Waits for the heap's own work. Returns what else must run first, or nothing if that is unknown.
std::optional<Clearance> Drain(Heap& heap) {
  try {
    Waiter waiter(heap);
    Clearance all = heap.WhatAllAwaits();
    if (waiter.Expect({all.work, {}})) waiter.WaitForAll();
    all.Poll();
    heap.order().DropStreams(true);
    return all;
  } catch (const DriverError& error) {
    if (WorkWillNeverRun(error)) return Clearance{};
    return std::nullopt;
  }
}

}  // namespace

void DestroyAfterWork(std::unique_ptr<Heap> heap, const std::string& title) noexcept {
  if (!InForkedChild()) {
    const InterruptScope uninterruptible(nullptr);
    CleanUp([&] {
      Census::Get().Remove(*heap);
      std::optional<Clearance> left = Drain(*heap);
      if (!left) left = Drain(*heap);
      if (!left) throw Error(title + " keeps its memory: work on it may still be running");
      Census::Get().Bury(std::move(heap), std::move(*left));
    });
  }
  // Unmapping under running work would end all CUDA work in the process.
  heap.release();  // NOLINT(bugprone-unused-return-value)
}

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
  if (DestroyClearedOrphans()) SweepInBackground();
}

bool Census::DestroyClearedOrphans() noexcept {
  const std::lock_guard lock(orphans_mutex_);
  orphans_.remove_if([](const Orphan& orphan) {
    try {
      orphan.clearance.Poll();
      return orphan.clearance.HasPassed();
    } catch (const DriverError& error) {
      return WorkWillNeverRun(error);
    } catch (const std::exception&) {
      return false;
    }
  });
  return !orphans_.empty();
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
    Reclaim(*other);
  }
}

void Census::Reclaim(Heap& heap) {
  if (!heap.pages().growing()) return;
  TakeTurns(heap, [&, first = true]() mutable {
    if (!heap.MayReleasePages()) return false;
    if (std::exchange(first, false)) heap.WithdrawIdlePages();
    heap.ReleaseCleared(kPagesInATurn);
    return heap.cleared_bytes() > 0;
  });
}

bool Census::ReleaseClearedSurplus() {
  const std::shared_lock census_lock(mutex_);
  bool any_left = false;
  for (Heap* heap : heaps_) {
    if (heap->counters().surplus_bytes.get() == 0) continue;
    try {
      TakeTurns(*heap, [&] { return !exiting_ && heap->ReleaseClearedSurplus(kPagesInATurn); });
      any_left = any_left || heap->counters().surplus_bytes.get() > 0;
    } catch (const DriverError& error) {  // it may be another GPU's, so it is not the caller's
      any_left = any_left || !WorkWillNeverRun(error);
    }
  }
  return any_left;
}

void Census::NoteSurplus() noexcept {
  last_surplus_at_ = std::chrono::steady_clock::now();
  SweepInBackground();
}

void Census::WaitForSurplus(const Context& gpu, Deadline since) {
  WaitUntil([&] {
    return !ReleaseClearedSurplus() || SumOnGpu(gpu, &Counters::surplus_bytes) == 0 ||
           std::chrono::steady_clock::now() >= since + Waiter::kPatienceForOthers;
  });
}

void Census::SweepInBackground() noexcept {
  if (sweeps_asked_++ > 0) return;
  // The driver registered its exit handlers before this one, so it shuts down after the sweeps end.
  [[maybe_unused]] static const int registered = std::atexit([] {
    if (!InForkedChild()) Get().EndSweeps();
  });
  const auto sweep = [this] {
    for (int served = 1; served > 0; served = (sweeps_asked_ -= served)) {
      do {
        std::this_thread::sleep_for(kSweepPeriod);
      } while (Sweep());
    }
  };
  if (!CleanUp([&] { std::thread(sweep).detach(); })) sweeps_asked_ = 0;
}

// Returns whether anything is left for another sweep.
bool Census::Sweep() noexcept {
  bool any_left = false;
  sweeping_ = true;
  if (!exiting_) {
    CleanUp([&] { any_left = ReleaseClearedSurplus(); });
    any_left = DestroyClearedOrphans() || any_left;
  }
  sweeping_ = false;
  return any_left;
}

// The thread must not be inside the driver as that shuts down. Nor may it keep the process alive.
void Census::EndSweeps() noexcept {
  exiting_ = true;
  const InterruptScope uninterruptible(nullptr);
  const Deadline enough = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  WaitUntil([&] { return !sweeping_ || std::chrono::steady_clock::now() >= enough; });
}

}  // namespace gpustream
