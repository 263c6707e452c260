#include "memory/heap.hpp"

#include "memory/invariant.hpp"

namespace gpustream {

Heap::Heap(Context& context, const AllocatorOptions& options)
    : context_(context.shared_from_this()) {
  if (options.backing != Backing::kRegions) {
    pages_ = Pages::OfVirtualMemory(context, options.limit_bytes);
  }
  if (!pages_ && options.backing == Backing::kVirtualMemory) {
    throw ConfigError(context.gpu().name +
                      " has no virtual memory management, or too few addresses");
  }
  if (!pages_) pages_ = Pages::OfRegions(context);
  pages_->set_growing(options.grow);
  set_limit(options.limit_bytes);
}

// A stream that was busy a moment ago most likely still is, so we take another hole without asking
// the driver. If it was idle, we do ask, since avoiding its claims would scatter the chunks.
Allocation Heap::TryDetour(Lane& lane, std::size_t size) {
  if (detours_left_ == 0 || !order_.WereAllClaimantsBusy(lane)) return {};
  --detours_left_;
  const Spot spot = FindOpen({&lane}, size);
  return spot.hole != nullptr ? Take(lane, spot) : Allocation{};
}

Spot Heap::FindOpen(Taker taker, std::size_t size) {
  Range found;
  Chunk* hole = chunks_.FindIf(size, [&](const Chunk& chunk) {
    order_.ForEachOpen(taker, chunk.range(), [&](Range open) {
      if (open.size() >= size) found = {open.begin, open.begin + size};
      return found.size() == 0;
    });
    return found.size() > 0;
  });
  return {hole, found};
}

std::vector<Spot> Heap::FindOpenPages(Taker taker) {
  std::vector<Spot> spots;
  chunks_.FindIf(pages_->granularity(), [&](Chunk& hole) {
    order_.ForEachOpen(taker, hole.range(), [&](Range open) {
      if (pages_->WholePagesIn(open).size() > 0) spots.push_back({&hole, open});
      return true;
    });
    return false;
  });
  return spots;
}

void Heap::FreeUnusual(Lane& lane, Chunk* chunk, bool reusable) noexcept {
  if (chunk->swappable) on_free(chunk->range());
  const bool lent = chunk->lent.exchange(false, std::memory_order_relaxed);
  if (chunk->next != nullptr) stitched_.extract(chunk).mapped().alias->live = false;
  while (chunk != nullptr) {
    Chunk* piece = std::exchange(chunk, chunk->next);
    counters_.in_use_bytes.Subtract(piece->size);
    if (lent) lent_.Span(piece->range());
    if (!reusable) continue;
    if (lent) {
      Park(lane, piece);
    } else {
      chunks_.Put(piece);
    }
  }
}

void Heap::AdoptSpares() {
  while (pages_->spare_bytes() > 0) {
    chunks_.Reserve();
    const Pages::Run run = pages_->MapSpares(chunks_.last()->end());
    chunks_.Append(run.range, run.joined);
    order_.DropClaims(run.range);
  }
}

std::vector<LiveAllocation> Heap::LiveAllocations() const {
  std::vector<LiveAllocation> live;
  for (const Chunk* chunk = chunks_.first(); chunk != chunks_.top(); chunk = chunk->after) {
    if (chunk->lane == nullptr) continue;
    if (chunk->next == nullptr) {
      live.push_back({chunk->address, chunk->size, chunk->lane->handle()});
    } else {
      const Stitched& whole = stitched_.at(chunk);
      live.push_back({whole.address, whole.size, chunk->lane->handle()});
    }
  }
  return live;
}

std::size_t Heap::LargestAllocation() {
  std::size_t in_pages = CountIdleBytes() + withdrawn_bytes() + pages_->spare_bytes();
  if (pages_->headroom() > 0) in_pages += std::min(pages_->headroom(), pages_->ReadCardBytes());
  std::size_t largest = RoundDown(in_pages, pages_->granularity());
  chunks_.FindIf(largest + kChunkAlignment, [&](const Chunk& hole) {
    order_.ForEachOpen({nullptr, WaitFor::kAnyStream}, hole.range(), [&](Range open) {
      largest = std::max(largest, open.size());
      return true;
    });
    return false;
  });
  return largest;
}

void Heap::Close() noexcept {
  closed_ = true;
  pages_->set_growing(true);
  condemned_aliases_await_.reset();  // its events would keep other devices' partitions alive
}

void Heap::set_limit(std::size_t limit_bytes) noexcept {
  counters_.limit_bytes.Set(limit_bytes);
  set_aside(aside_bytes_);
  FitSurplus();
}

void Heap::set_aside(std::size_t nbytes) noexcept {
  aside_bytes_ = nbytes;
  // Far above any card, and low enough that no sum of sizes overflows.
  pages_->set_limit(std::min(counters_.limit_bytes.get(), std::size_t{1} << 60) - nbytes);
}

void Heap::Publish() noexcept {
  counters_.reserved_bytes.Set(pages_->reserved() - pages_->away_bytes());
  counters_.surplus_bytes.Set(pages_->surplus());
  counters_.peak_reserved_bytes.RaiseTo(pages_->reserved());
  if (const Aliases* aliases = pages_->aliases()) counters_.remaps.Set(aliases->remaps());
  if constexpr (kCheckInvariants) CheckInvariants();
}

void Heap::CheckInvariants() const noexcept {
  std::size_t mapped_bytes = 0;
  for (const auto& [address, page] : pages_->mapped()) mapped_bytes += page.size;
  Invariant(mapped_bytes == pages_->mapped_bytes() + pages_->surplus(),
            "a page is mapped or spare");
  Invariant(pages_->reserved() <= pages_->capacity(), "the cap counts physical pages");

  std::size_t arena_bytes = 0;
  std::size_t live_bytes = 0;
  for (const Chunk* chunk = chunks_.first(); chunk != chunks_.top(); chunk = chunk->after) {
    arena_bytes += chunk->size;
    Invariant(chunk->size > 0 && pages_->PagesUnder(chunk->range()).end >= chunk->end(),
              "every chunk lies on mapped pages");
    Invariant(!chunk->joined || chunk->before->end() == chunk->address, "joined chunks touch");
    Invariant(!(chunk->free && chunk->joined && chunk->before->free), "free neighbours merge");
    if (chunk->lane == nullptr) continue;
    for (const Chunk* piece = chunk; piece != nullptr; piece = piece->next) {
      Invariant(!piece->free, "a live chunk is not free");
      live_bytes += piece->size;
    }
    Invariant(chunk->next == nullptr || stitched_.at(chunk).alias->complete,
              "a live chunk never moves");
  }
  Invariant(arena_bytes <= mapped_bytes, "the arena has each page once");
  Invariant(live_bytes == counters_.in_use_bytes.get(), "in use means the live chunks");
  for (const auto& [address, withdrawn] : withdrawn_) {
    Invariant(!withdrawn.page->free && withdrawn.page->size == pages_->mapped().at(address).size,
              "no chunk lies on a withdrawn page");
  }
}

}  // namespace gpustream
