#include "memory/pages/pages.hpp"

namespace gpustream {

std::optional<std::size_t> Pages::FindBacked(Range hole, std::size_t size) const noexcept {
  for (auto run = RunAfter(hole.begin); run != runs_.end() && run->range.Overlaps(hole); ++run) {
    const std::size_t begin = std::max(hole.begin, run->range.begin);
    if (std::min(hole.end, run->range.end) - begin >= size) return begin;
  }
  return std::nullopt;
}

void Pages::MovePages(const PageMoves& moves, std::size_t size) {
  const ContextScope scope(context_);
  const std::size_t reserved_before = reserved_;
  Evict(moves.evict);
  try {
    if (backing_ == Backing::kRegions) {  // a region cannot move
      while (ReleaseSpare(0)) continue;
    }
    CreateMissing(moves.map);
    MapAll(moves.map);
    Open({moves.offset, moves.offset + size});
  } catch (...) {
    CleanUp([&] {
      Evict(moves.map);
      while (ReleaseSpare(growing_ ? reserved_before : capacity_)) continue;
      Fill();
      if (backing_ == Backing::kRegions) MapSpares();
    });
    throw;
  }
  if (backing_ == Backing::kVirtualMemory) remaps_ += moves.evict.size();
}

void Pages::CreateMissing(std::span<const Range> pages) {
  std::map<std::size_t, std::size_t> counts;  // by size
  for (const Range page : pages) ++counts[page.size()];
  const std::size_t reserved_before = reserved_;
  for (const auto& [size, count] : counts) {
    for (std::size_t held = spares_.count(size); held < count; ++held) {
      if (!CreateSpare(size)) throw CardFull(reserved_ - reserved_before);
    }
  }
}

bool Pages::CreateSpare(std::size_t size) {
  const std::optional<std::uint64_t> handle = Create(size);
  if (!handle) return false;
  spares_.emplace(size, *handle);
  reserved_ += size;
  return true;
}

void Pages::MapAll(std::span<const Range> pages) {
  for (const Range range : pages) {
    const auto spare = spares_.find(range.size());
    const CUdeviceptr address = Map(range, spare->second);
    Page& page = mapped_[range.begin];
    page.size = range.size();
    page.handle = spare->second;
    page.address = address;
    spares_.erase(spare);
  }
}

void Pages::Open(Range range) {
  auto page = std::prev(mapped_.upper_bound(range.begin));
  const auto end = mapped_.lower_bound(range.end);
  while (page != end) {
    // One call for each stretch of new pages.
    const auto first = page;
    Range stretch{page->first, page->first};
    for (; page != end && page->first == stretch.end &&
           page->second.accessible == first->second.accessible;
         ++page) {
      stretch.end += page->second.size;
    }
    if (!first->second.accessible) GrantAccess(stretch);
    for (auto opened = first; opened != page; ++opened) {
      opened->second.accessible = true;
      opened->second.withheld = false;
    }
  }
  Reindex();
}

void Pages::Evict(std::span<const Range> pages) {
  if (pages.empty()) return;
  const ContextScope scope(context_);
  for (const Range range : pages) {
    if (const auto page = mapped_.find(range.begin); page != mapped_.end()) {
      page->second.withheld = true;
    }
  }
  Reindex();
  for (const Range range : pages) {
    const auto page = mapped_.find(range.begin);
    if (page == mapped_.end()) continue;
    Unmap(range);
    spares_.emplace(range.size(), page->second.handle);
    mapped_.erase(page);
  }
}

bool Pages::ReleaseSpare(std::size_t floor_bytes) {
  if (spares_.empty() || reserved_ <= floor_bytes) return false;
  const ContextScope scope(context_);
  // A release is never tried twice: it may have reported an earlier call's error.
  const auto smallest = spares_.extract(spares_.begin());
  reserved_ -= smallest.key();
  Release(smallest.mapped());
  return true;
}

bool Pages::Fill() {
  if (growing_ || headroom() == 0) return true;
  const ContextScope scope(context_);
  while (headroom() > 0) {
    if (!CreateSpare(NextFillSize())) return false;
  }
  return true;
}

void Pages::MapSpares() {
  const std::vector<Range> homes = HomesForSpares();
  if (homes.empty()) return;
  const ContextScope scope(context_);
  MapAll(homes);
  Open({homes.front().begin, homes.back().end});
}

void Pages::ReleaseAll() noexcept {
  // A second round finishes the job after a passing failure.
  for (int round = 0; round < 2 && reserved_ > 0; ++round) {
    CleanUp([&] {
      const ContextScope scope(context_);
      std::vector<Range> pages;
      pages.reserve(mapped_.size());
      for (const auto& [offset, page] : mapped_) pages.push_back({offset, offset + page.size});
      Evict(pages);
      while (ReleaseSpare(0)) continue;
    });
  }
}

void Pages::Reindex() {
  first_run_ = {};
  runs_.clear();
  for (const auto& [offset, page] : mapped_) {
    if (page.withheld || !page.accessible) continue;
    // Two regions are two allocations, even if their addresses happen to touch.
    if (backing_ == Backing::kRegions || runs_.empty() || runs_.back().range.end != offset) {
      runs_.push_back({{offset, offset}, page.address});
    }
    runs_.back().range.end += page.size;
  }
  if (!runs_.empty() && runs_.front().range.begin == 0) first_run_ = runs_.front();
}

std::size_t Pages::spare_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const auto& [size, handle] : spares_) bytes += size;
  return bytes;
}

}  // namespace gpustream
