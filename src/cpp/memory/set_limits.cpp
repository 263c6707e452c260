// Moving memory between allocators, all or nothing.
#include <deque>
#include <mutex>
#include <vector>

#include "memory/allocator.hpp"
#include "memory/size_text.hpp"
#include "memory/waiter.hpp"

namespace gpustream {
namespace {

struct Change {
  Heap* heap;
  const Context* gpu;
  std::size_t old_limit;
  std::size_t new_limit;
  std::vector<Range> surplus;

  std::size_t new_capacity() const { return RoundDown(new_limit, heap->pages().granularity()); }
};

// The last of `idle` that must go for the heap to fit its new limit. False if all are too few.
bool ChooseSurplus(Change& change, const std::vector<Range>& idle) {
  Pages& pages = change.heap->pages();
  std::size_t kept_bytes = pages.reserved() - pages.spare_bytes();
  change.surplus.clear();
  for (auto page = idle.rbegin(); page != idle.rend() && kept_bytes > change.new_capacity();
       ++page) {
    change.surplus.push_back(*page);
    kept_bytes -= page->size();
  }
  return kept_bytes <= change.new_capacity();
}

// Whether the card has what the heaps on the GPU of `taker` need beyond what they give up.
bool CardHasRoom(const Change& taker, const std::vector<Change>& changes) {
  std::size_t before = 0;
  std::size_t after = 0;
  for (const Change& change : changes) {
    if (change.gpu != taker.gpu) continue;
    const Pages& pages = change.heap->pages();
    before += pages.reserved();
    after += std::min(change.new_capacity(),
                      pages.growing() ? pages.reserved() : 2 * taker.gpu->gpu().total_bytes);
  }
  return after <= before || after - before <= taker.gpu->ReadFreeBytes();
}

// Brings every heap to its limit, and returns the one for which the card ran out, if any. A giver
// lets go of a page only when a taker needs it, or at the end, so little is ever up for grabs.
const Change* Exchange(const std::vector<Change>& changes) {
  const auto release_one = [](const Change& giver) {
    return giver.heap->pages().ReleaseSpare(giver.heap->pages().capacity());
  };
  for (const Change& taker : changes) {
    while (!taker.heap->pages().Fill()) {
      const auto gives = [&](const Change& c) { return c.gpu == taker.gpu && release_one(c); };
      if (std::ranges::none_of(changes, gives)) return &taker;
    }
  }
  for (const Change& giver : changes) {
    while (release_one(giver)) continue;
    if (!giver.heap->pages().Fill()) return &giver;  // its last page was larger than its surplus
  }
  return nullptr;
}

// Returns the change for which the card ran out, if any.
const Change* Apply(const std::vector<Change>& changes) {
  for (const Change& change : changes) {
    const Pages& pages = change.heap->pages();
    const bool takes = !pages.growing() && change.new_capacity() > pages.reserved();
    if (takes && !CardHasRoom(change, changes)) return &change;
  }
  const auto map_spares = [&] {
    for (const Change& change : changes) CleanUp([&] { change.heap->pages().MapSpares(); });
  };
  const auto undo = [&] {
    for (const Change& change : changes) change.heap->set_limit(change.old_limit);
    CleanUp([&] {
      if (Exchange(changes) == nullptr) return;
      throw Error("another user of the GPU took memory while limits were being changed");
    });
    map_spares();
  };
  try {
    for (const Change& change : changes) change.heap->pages().Evict(change.surplus);
    for (const Change& change : changes) change.heap->set_limit(change.new_limit);
    if (const Change* failed = Exchange(changes)) {
      undo();
      return failed;
    }
  } catch (...) {
    undo();
    throw;
  }
  for (const Change& change : changes) change.heap->NotePeak();
  map_spares();
  return nullptr;
}

}  // namespace

void Allocator::SetLimits(std::span<const NewLimit> limits) {
  RefuseInForkedChild();
  std::vector<NewLimit> sorted(limits.begin(), limits.end());
  std::ranges::sort(sorted, {}, &NewLimit::allocator);  // the order of locking
  if (const auto twice = std::ranges::adjacent_find(sorted, {}, &NewLimit::allocator);
      twice != sorted.end()) {
    throw ConfigError(twice->allocator->name_ + " is given two limits");
  }
  std::deque<Waiter> waiters;
  for (const NewLimit& limit : sorted) waiters.emplace_back(*limit.allocator->heap_);

  for (bool asked_neighbours = false;;) {
    std::vector<std::unique_lock<SpinLock>> locks;
    std::vector<Change> changes;
    const Waiter* blocked = nullptr;
    for (const auto [allocator, limit_bytes] : sorted) {
      Heap& heap = *allocator->heap_;
      Waiter& waiter = waiters[changes.size()];
      locks.emplace_back(heap.lock);
      if (heap.closed) throw ClosedError(allocator->name_ + " is closed");
      Change& change = changes.emplace_back(Change{
          &heap, &allocator->context_->primary(), heap.stats().limit_bytes, limit_bytes, {}});
      if (ChooseSurplus(change, {})) continue;
      const Heap::IdlePages idle = heap.FindIdlePages();
      if (ChooseSurplus(change, idle.settled)) continue;

      const std::size_t in_use_bytes = heap.stats().in_use_bytes;
      Tickets work;
      if (in_use_bytes <= change.new_capacity()) {
        work = ChooseSurplus(change, idle.all) ? heap.WithholdUnsettled(idle)
                                               : heap.order().PendingWork();
      }
      if (!waiter.Expect(std::move(work))) {
        std::size_t busy_bytes = heap.pages().reserved() - heap.pages().spare_bytes();
        for (const Range page : idle.all) busy_bytes -= page.size();
        throw ConfigError(allocator->name_ + " cannot shrink to " + SizeText(limit_bytes) +
                          ": it has " + SizeText(in_use_bytes) + " in use, on " +
                          SizeText(busy_bytes) + " of pages. No limit was changed.");
      }
      blocked = &waiter;
    }
    const Change* failed = blocked == nullptr ? Apply(changes) : nullptr;
    locks.clear();

    if (blocked != nullptr) {
      blocked->WaitForAny();
    } else if (failed == nullptr) {
      return;
    } else if (const Allocator& taker = *sorted[failed - changes.data()].allocator;
               !std::exchange(asked_neighbours, true)) {
      taker.ReclaimFromNeighbours();
    } else {
      taker.ThrowOutOfMemory("change its limit to " + SizeText(failed->new_limit), true,
                             failed->new_limit);
    }
  }
}

}  // namespace gpustream
