// How pages leave a heap.
#include <algorithm>
#include <ranges>

#include "memory/heap.hpp"

namespace gpustream {
namespace {

// Leaves out what a capturing stream has claimed: nobody can wait for that.
constexpr Taker kAnybody{nullptr, WaitFor::kAnyStream};

}  // namespace

std::size_t Heap::CountIdleBytes() {
  UnparkAll();
  order_.Refresh();
  std::size_t bytes = 0;
  for (const Spot& spot : FindOpenPages(kAnybody)) bytes += pages_->WholePagesIn(spot.range).size();
  return bytes;
}

Clearance Heap::ClearanceFor(Range range, std::optional<Clearance>& for_lent) {
  Clearance clearance{order_.WorkOn(range), {}};
  if (lent_.Overlaps(range)) {
    if (!for_lent) for_lent = {order_.SealOwnWork(), {std::make_shared<Guard>(*context_)}};
    clearance.Add(*for_lent);
  }
  return clearance;
}

void Heap::WithdrawIdlePages() {
  UnparkAll();
  order_.Refresh();
  std::optional<Clearance> for_lent;
  const std::vector<Spot> spots = FindOpenPages(kAnybody);
  // From the top down, so that each spot's hole stays what it was.
  for (const Spot& spot : spots | std::views::reverse) {
    for (Range left = pages_->WholePagesIn(spot.range); left.size() > 0;) {
      const Range page = pages_->PagesUnder({left.end - 1, left.end});
      chunks_.Reserve();
      const bool is_away = pages_->mapped().at(page.begin).is_away;
      Clearance clearance = is_away ? Clearance{} : ClearanceFor(page, for_lent);
      Withdrawn& withdrawn = withdrawn_[page.begin];
      withdrawn = {chunks_.Take(spot.hole, page), std::move(clearance)};
      left.end = page.begin;
    }
  }
}

Clearance Heap::WhatWithdrawnAwait() const {
  Clearance all;
  for (const auto& [address, withdrawn] : withdrawn_) all.Add(withdrawn.clearance);
  for (const auto& [address, surplus] : surplus_) all.Add(surplus.clearance);
  return all;
}

Clearance Heap::WhatAllAwaits() {
  UnparkAll();
  order_.Refresh();
  Clearance all{order_.AllWork(), {}};
  std::optional<Clearance> for_lent;
  if (!pages_->mapped().empty() && lent_ != kNoRange) all.Add(ClearanceFor(lent_, for_lent));
  return all;
}

template <typename Predicate>
std::size_t Heap::SumWithdrawnIf(Predicate counts) const noexcept {
  std::size_t bytes = 0;
  for (const auto& [address, withdrawn] : withdrawn_) {
    if (counts(withdrawn.clearance)) bytes += withdrawn.page->size;
  }
  return bytes;
}

std::size_t Heap::withdrawn_bytes() const noexcept {
  return SumWithdrawnIf([](const Clearance& /*clearance*/) { return true; });
}

std::size_t Heap::cleared_bytes() const noexcept {
  return SumWithdrawnIf([](const Clearance& clearance) { return clearance.HasPassed(); });
}

std::size_t Heap::finished_bytes() const noexcept {
  return SumWithdrawnIf([](const Clearance& clearance) { return AllPassed(clearance.work); });
}

void Heap::EvictCleared(std::size_t floor_bytes, std::size_t most_pages) {
  if (withdrawn_.empty()) return;
  const ContextScope scope(*context_);
  std::size_t mapped_bytes = pages_->mapped_bytes();
  for (auto entry = withdrawn_.end(); entry != withdrawn_.begin() && mapped_bytes > floor_bytes;) {
    const Withdrawn& withdrawn = (--entry)->second;
    if (!withdrawn.clearance.HasPassed()) continue;
    if (most_pages-- == 0) return;
    pages_->Evict(entry->first);
    mapped_bytes -= withdrawn.page->size;
    chunks_.Remove(withdrawn.page);
    entry = withdrawn_.erase(entry);
  }
}

std::size_t Heap::ReleaseCleared(std::size_t most_pages) {
  const std::size_t reserved_before = pages_->reserved();
  PollWithdrawn();
  EvictCleared(0, most_pages);
  while (pages_->ReleaseSpare(0)) continue;
  return reserved_before - pages_->reserved();
}

void Heap::FitSurplus() noexcept {
  for (auto entry = withdrawn_.begin(); entry != withdrawn_.end();) {
    if (pages_->mapped_bytes() <= pages_->capacity()) break;
    const auto page = entry++;
    if (!AllPassed(page->second.clearance.work)) continue;
    pages_->CountAsSurplus(page->first);
    surplus_.insert(withdrawn_.extract(page));
  }
  for (auto entry = surplus_.begin(); entry != surplus_.end();) {
    const auto page = entry++;
    if (pages_->mapped_bytes() + page->second.page->size > pages_->capacity()) continue;
    pages_->CountAsReserved(page->first);
    withdrawn_.insert(surplus_.extract(page));
  }
}

bool Heap::ReleaseClearedSurplus(std::size_t most_pages) {
  if (surplus_.empty()) return false;
  PollWithdrawn();
  std::size_t released = 0;
  for (auto entry = surplus_.begin(); entry != surplus_.end() && released < most_pages;) {
    const auto page = entry++;
    if (!page->second.clearance.HasPassed()) continue;
    pages_->ReleaseSurplus(page->first);
    chunks_.Remove(page->second.page);
    surplus_.erase(page);
    ++released;
  }
  // A shrink on a full card may have left it short of the granules that end its limit.
  if (released > 0 && !pages_->growing() && pages_->headroom() > 0) {
    const auto fill = [&] {
      pages_->Fill();
      AdoptSpares();
    };
    if (!CleanUp(fill)) CleanUp(fill);
  }
  return released == most_pages;
}

// The claims on a withdrawn page are still there, so it comes back as any free chunk.
bool Heap::RestoreWithdrawn(std::size_t hole_bytes, std::size_t least_page) noexcept {
  bool restored = false;
  for (auto entry = withdrawn_.begin(); entry != withdrawn_.end();) {
    Chunk* page = entry->second.page;
    if (page->size < least_page) {
      ++entry;
      continue;
    }
    entry = withdrawn_.erase(entry);
    restored = true;
    if (chunks_.Put(page)->size >= hole_bytes) break;
  }
  return restored;
}

}  // namespace gpustream
