// Moving memory between allocators, all or nothing.
#include <deque>
#include <mutex>
#include <vector>

#include "memory/cap_lock.hpp"
#include "memory/recovery.hpp"
#include "memory/size_text.hpp"

namespace gpustream {
namespace {

// Resizes run one at a time. One that fails must take back the pages that it has released, which
// another resize could otherwise have taken in the meantime.
std::mutex exchange_mutex;

struct Change {
  const Allocator* allocator;
  Heap* heap;
  const Context* gpu;
  std::size_t old_limit;
  std::size_t new_limit;

  std::size_t new_capacity() const {
    return RoundDown(new_limit - std::min(new_limit, heap->aside_bytes()),
                     heap->pages().granularity());
  }
  // The memory that the heap must give up, but cannot unmap yet because of a guard.
  std::size_t guarded_bytes() const {
    const Pages& pages = heap->pages();
    const std::size_t stuck = pages.mapped_bytes() + pages.surplus() - heap->cleared_bytes();
    return stuck - std::min(stuck, new_capacity());
  }
};

// Whether the heap can give up enough pages to fit its new limit. If not, `waiter` is told what to
// wait for. A guarded page can be given up as surplus, unless the card needs its memory `now`.
bool MakeRoom(const Change& change, const std::string& name, bool now, Waiter& waiter) {
  Heap& heap = *change.heap;
  heap.ReleaseClearedSurplus();
  const std::size_t mapped_bytes = heap.pages().mapped_bytes();
  const bool aside_fits = heap.aside_bytes() <= change.new_limit;
  if (aside_fits && mapped_bytes <= change.new_capacity()) return true;
  const std::string refusal = name + " cannot shrink to " + SizeText(change.new_limit);
  const std::size_t busy_bytes = mapped_bytes - heap.withdrawn_bytes() - heap.CountIdleBytes();
  if (!aside_fits || busy_bytes > change.new_capacity()) {
    throw ConfigError(refusal + ": it has " + SizeText(change.allocator->Stats().in_use_bytes) +
                      " in use, on " + SizeText(busy_bytes + heap.aside_bytes()) +
                      " of pages. No limit was changed.");
  }
  // After a wait, withdraw more pages only if those from before are too few. Other threads go on
  // freeing, so each withdrawal would add work to wait for, and the resize might never end.
  if (!waiter.has_waited() || mapped_bytes - heap.withdrawn_bytes() > change.new_capacity()) {
    heap.WithdrawIdlePages();
  }
  heap.PollWithdrawn();
  // A region is replaced whole, so as surplus it would leave the device with up to twice its limit.
  const bool unguarded_only = now || heap.pages().aliases() == nullptr;
  const std::size_t going_bytes = unguarded_only ? heap.cleared_bytes() : heap.finished_bytes();
  if (mapped_bytes - going_bytes <= change.new_capacity()) return true;
  if (waiter.Expect(heap.WhatWithdrawnAwait())) return false;
  throw ConflictError(refusal +
                      " yet: a library has had its pages, and work that other streams have queued "
                      "could still touch them. Try again once that has run. No limit was changed.");
}

// What the heaps on the GPU of `taker` need of the card beyond what they give up.
std::size_t CountGrowth(const Change& taker, const std::vector<Change>& changes) {
  std::size_t before = 0;
  std::size_t after = 0;
  for (const Change& change : changes) {
    if (change.gpu != taker.gpu) continue;
    const Pages& pages = change.heap->pages();
    const std::size_t most =
        pages.growing() ? pages.held_bytes() : 2 * taker.gpu->gpu().total_bytes;
    before += pages.held_bytes();
    after += std::min(change.new_capacity(), most) + change.guarded_bytes();
  }
  return after - std::min(after, before);
}

bool CardHasRoom(const Change& taker, const std::vector<Change>& changes,
                 std::size_t coming_bytes = 0) {
  const std::size_t growth_bytes = CountGrowth(taker, changes);
  return growth_bytes <= coming_bytes ||
         growth_bytes - coming_bytes <= taker.heap->pages().ReadCardBytes();
}

// Whether the card will have room once guards have passed, here and on `surplus_bytes` elsewhere.
bool GuardsAreInTheWay(const Change& taker, const std::vector<Change>& changes,
                       std::size_t surplus_bytes) {
  std::size_t bytes = surplus_bytes;
  for (const Change& change : changes) {
    if (change.gpu == taker.gpu) bytes += change.guarded_bytes();
  }
  return bytes > 0 && CardHasRoom(taker, changes, bytes);
}

// Brings every heap to its limit, and returns the one for which the card ran out, if any. A heap
// that shrinks releases a page only when one that grows needs it, or at the end. That leaves
// little free memory for another process to take halfway through.
const Change* Exchange(const std::vector<Change>& changes) {
  const auto release_one = [](const Change& giver) {
    return giver.heap->pages().ReleaseSpare(giver.heap->pages().capacity());
  };
  // A heap with surplus is less than a page short of its limit, and is filled up when its surplus
  // is released.
  const auto can_do_without = [](const Change& c) { return c.heap->pages().surplus() > 0; };
  for (const Change& taker : changes) {
    while (!taker.heap->pages().Fill()) {
      const auto gives = [&](const Change& c) { return c.gpu == taker.gpu && release_one(c); };
      if (std::ranges::any_of(changes, gives)) continue;
      if (!can_do_without(taker)) return &taker;
      break;
    }
  }
  for (const Change& giver : changes) {
    while (release_one(giver)) continue;
    // The last page that it released may have taken it below its limit.
    if (!giver.heap->pages().Fill() && !can_do_without(giver)) return &giver;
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
    if (pages.growing() || change.new_capacity() <= pages.held_bytes()) continue;
    if (!CardHasRoom(change, changes)) return {&change};
    try {
      pages.ReserveAddresses(change.new_capacity() - pages.held_bytes());
    } catch (const AddressesRefused&) {
      return {&change, Shortage::kAddresses};
    }
  }
  const auto adopt_spares = [&] {
    for (const Change& change : changes) CleanUp([&] { change.heap->AdoptSpares(); });
  };
  // This leaves the pages withdrawn, since the next try needs their guards. An allocation that
  // needs them restores them.
  const auto undo = [&] {
    for (const Change& change : changes) change.heap->set_limit(change.old_limit);
    CleanUp([&] {
      if (Exchange(changes) == nullptr) return;
      throw Error("another user of the GPU took memory while limits were being changed");
    });
    adopt_spares();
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
  for (const Change& change : changes) change.heap->RestoreWithdrawn();
  adopt_spares();
  return {};
}

}  // namespace

void Allocator::SetLimits(std::span<const NewLimit> limits) {
  RefuseInForkedChild();
  std::vector<NewLimit> sorted(limits.begin(), limits.end());
  std::ranges::sort(sorted, {}, &NewLimit::allocator);  // the order in which they are locked
  if (const auto twice = std::ranges::adjacent_find(sorted, {}, &NewLimit::allocator);
      twice != sorted.end()) {
    throw ConfigError(twice->allocator->title_ + " is given two limits");
  }
  for (const auto [allocator, limit_bytes] : sorted) {
    Heap* second = allocator->second_heap();
    if (second != nullptr && limit_bytes < allocator->Stats().limit_bytes)
      ReleaseIdlePages(*second, true);
  }
  const Deadline since = std::chrono::steady_clock::now();
  std::vector<Waiter> waiters;
  waiters.reserve(sorted.size());
  for (const NewLimit& limit : sorted) waiters.emplace_back(*limit.allocator->heap_);
  Recovery recovery(waiters, Recovery::Patience::kFromNow);

  for (;;) {
    std::unique_lock exchange(exchange_mutex);
    std::deque<CapLock> locks;
    std::vector<Change> changes;
    bool must_wait = false;
    for (const auto [allocator, limit_bytes] : sorted) {
      Heap& heap = *allocator->heap_;
      Waiter& waiter = waiters[changes.size()];
      locks.emplace_back(*allocator);
      if (heap.closed()) throw ClosedError(allocator->title_ + " is closed");
      changes.push_back({allocator, &heap, &allocator->context_->primary(),
                         heap.counters().limit_bytes.get(), limit_bytes});
      if (!MakeRoom(changes.back(), allocator->title_, recovery.waited_for_surplus(), waiter)) {
        recovery.PlanWait(waiter);
        must_wait = true;
      }
    }
    const Failure failure = must_wait ? Failure{} : Apply(changes);
    const Change* failed = failure.change;
    const auto would_fit = [&](std::size_t surplus) {
      return GuardsAreInTheWay(*failed, changes, surplus);
    };
    const bool tries_again = failed == nullptr
                                 ? must_wait
                                 : recovery.PlanRemedy(*failed->heap, failure.shortage, would_fit);
    const bool leaves_surplus = std::ranges::any_of(
        changes, [](const Change& change) { return change.heap->pages().surplus() > 0; });
    const std::size_t growth_bytes = failed == nullptr ? 0 : CountGrowth(*failed, changes);
    locks.clear();
    exchange.unlock();
    if (leaves_surplus) Census::Get().NoteSurplus();

    if (tries_again) {
      recovery.TakeStep();
      continue;
    }
    if (failed == nullptr) return;
    Allocator& refused = *sorted[failed - changes.data()].allocator;
    const std::optional<std::string> why =
        failure.shortage == Shortage::kCard ? refused.SwapOutOthers(growth_bytes, true, since) : "";
    if (!why) continue;
    refused.ThrowOutOfMemory("change its limit to " + SizeText(failed->new_limit), failure.shortage,
                             failed->new_limit, *why);
  }
}

}  // namespace gpustream
