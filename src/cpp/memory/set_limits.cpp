// Moving memory between allocators, all or nothing.
#include <deque>
#include <mutex>
#include <vector>

#include "memory/census.hpp"
#include "memory/size_text.hpp"
#include "memory/waiter.hpp"

namespace gpustream {
namespace {

struct Change {
  Heap* heap;
  const Context* gpu;
  std::size_t old_limit;
  std::size_t new_limit;

  std::size_t new_capacity() const { return RoundDown(new_limit, heap->pages().granularity()); }
};

// Whether enough pages are cleared for the heap to fit its new limit. If not, `waiter` has what to
// wait for.
bool MakeRoom(const Change& change, const std::string& name, Waiter& waiter) {
  Heap& heap = *change.heap;
  const std::size_t mapped_bytes = heap.pages().reserved() - heap.pages().spare_bytes();
  if (mapped_bytes <= change.new_capacity()) return true;
  const std::string refusal = name + " cannot shrink to " + SizeText(change.new_limit);
  const std::size_t busy_bytes = mapped_bytes - heap.withdrawn_bytes() - heap.CountIdleBytes();
  if (busy_bytes > change.new_capacity()) {
    throw ConfigError(refusal + ": it has " + SizeText(heap.counters().in_use_bytes.get()) +
                      " in use, on " + SizeText(busy_bytes) + " of pages. No limit was changed.");
  }
  // Asking for new pages each time would bring new work to wait for.
  if (!waiter.has_waited() || mapped_bytes - heap.withdrawn_bytes() > change.new_capacity()) {
    heap.WithdrawIdlePages();
  }
  heap.PollWithdrawn();
  if (mapped_bytes - heap.cleared_bytes() <= change.new_capacity()) return true;
  if (waiter.Expect(heap.WhatWithdrawnAwait())) return false;
  throw ConflictError(refusal +
                      " yet: a library has had its pages, and work that other streams have queued "
                      "could still touch them. Try again once that has run. No limit was changed.");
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
  return after <= before || after - before <= taker.heap->pages().ReadCardBytes();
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

struct Failure {
  const Change* change = nullptr;
  Shortage shortage = Shortage::kCard;
};

Failure Apply(const std::vector<Change>& changes) {
  for (const Change& change : changes) {
    Pages& pages = change.heap->pages();
    if (pages.growing() || change.new_capacity() <= pages.reserved()) continue;
    if (!CardHasRoom(change, changes)) return {&change};
    try {
      pages.ReserveAddresses(change.new_capacity() - pages.reserved());
    } catch (const AddressesRefused&) {
      return {&change, Shortage::kAddresses};
    }
  }
  const auto fill_arenas = [&] {
    for (const Change& change : changes) {
      change.heap->RestoreWithdrawn();
      CleanUp([&] { change.heap->AdoptSpares(); });
    }
  };
  const auto undo = [&] {
    for (const Change& change : changes) change.heap->set_limit(change.old_limit);
    CleanUp([&] {
      if (Exchange(changes) == nullptr) return;
      throw Error("another user of the GPU took memory while limits were being changed");
    });
    fill_arenas();
  };
  try {
    for (const Change& change : changes) change.heap->EvictCleared(change.new_capacity());
    for (const Change& change : changes) change.heap->set_limit(change.new_limit);
    if (const Change* failed = Exchange(changes)) {
      undo();
      return {failed};
    }
  } catch (...) {
    undo();
    throw;
  }
  fill_arenas();
  return {};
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
    std::deque<PagesLock> locks;
    std::vector<Change> changes;
    Waiter* blocked = nullptr;
    for (const auto [allocator, limit_bytes] : sorted) {
      Heap& heap = *allocator->heap_;
      Waiter& waiter = waiters[changes.size()];
      locks.emplace_back(heap);
      if (heap.closed()) throw ClosedError(allocator->name_ + " is closed");
      changes.push_back(
          {&heap, &allocator->context_->primary(), heap.counters().limit_bytes.get(), limit_bytes});
      if (!MakeRoom(changes.back(), allocator->name_, waiter)) blocked = &waiter;
    }
    const auto [failed, shortage] = blocked == nullptr ? Apply(changes) : Failure{};
    locks.clear();

    if (blocked != nullptr) {
      blocked->WaitForAny();
    } else if (failed == nullptr) {
      return;
    } else if (const Allocator& taker = *sorted[failed - changes.data()].allocator;
               !std::exchange(asked_neighbours, true)) {
      Census::Get().ReclaimFor(*taker.heap_);
    } else {
      taker.ThrowOutOfMemory("change its limit to " + SizeText(failed->new_limit), shortage,
                             failed->new_limit);
    }
  }
}

}  // namespace gpustream
