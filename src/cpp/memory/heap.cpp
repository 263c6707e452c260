#include "memory/heap.hpp"

namespace gpustream {

Heap::Heap(Context& context, const AllocatorOptions& options) : context_(context) {
  if (options.backing != Backing::kRegions) {
    pages_ = Pages::OfVirtualMemory(context, options.limit_bytes);
  }
  if (!pages_ && options.backing == Backing::kVirtualMemory) {
    throw ConfigError(context.gpu().name + " has no virtual memory management");
  }
  if (!pages_) pages_ = Pages::OfRegions(context);
  pages_->set_growing(options.grow);
  set_limit(options.limit_bytes);
}

Heap::Attempt Heap::Allocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                             bool insist, bool for_graph) {
  if (nbytes > pages_->capacity() - counters_.in_use_bytes.get()) return {};
  if (nbytes > context_.gpu().total_bytes) return {{}, {}, true};
  const ContextScope scope(context_);
  if (!for_graph && stream->IsCapturing()) {
    throw ConfigError(
        "cannot allocate on a stream that is capturing a CUDA graph: allocate before the capture");
  }
  Attempt attempt =
      Search(order_.Attach(stream), *stream, RoundUp(nbytes, kBlockAlignment), insist);
  if (attempt.allocation.block != nullptr) order_.AddUse(attempt.allocation.block, stream);
  return attempt;
}

// Each step costs more than the one before it.
Heap::Attempt Heap::Search(Lane& lane, GpuStream& stream, std::size_t size, bool insist) {
  Attempt attempt;
  const auto got = [&](Allocation allocation) {
    attempt.allocation = allocation;
    return allocation.block != nullptr;
  };

  // A block that other streams have finished with.
  order_.Refresh(&lane);
  const Spot own = blocks_.Find(lane, size);
  if (own.hole == nullptr && own.offset + size > blocks_.top()->offset) {
    order_.TakePassed(lane, size);
  }
  if (got(TakeIfBacked(lane, size))) return attempt;

  // New pages, while there are plenty.
  Supply supply{pages_->headroom() > 0 ? context_.ReadFreeBytes() : 0, {}};
  const std::size_t room = std::min(pages_->headroom(), supply.card_bytes) + pages_->spare_bytes();
  if (room >= size + 2 * pages_->page_size() && got(TakeWithPages(lane, size, supply))) {
    return attempt;
  }

  // Pages that can move at once, or else any hole that has its pages.
  IdlePages idle;
  const auto move_pages = [&] {
    if (got(TakeIfBacked(lane, size))) return true;
    idle = FindIdlePages();
    order_.TakeAllPassed(lane);
    supply.movable = idle.settled;
    return got(TakeIfBacked(lane, size)) || got(TakeWithPages(lane, size, supply)) ||
           got(TakeAnyBacked(lane, size));
  };
  if (move_pages()) return attempt;
  attempt.card_ran_out = supply.card_bytes < pages_->headroom();
  if (attempt.card_ran_out && !insist) return attempt;

  // Blocks that other streams still use: this stream waits for them, and the host does not.
  if (!stream.IsCapturing()) {
    if (order_.TakeBusy(lane, stream, size) && move_pages()) return attempt;
    if (order_.TakeAllBusy(lane, stream) && move_pages()) return attempt;
  }

  // Pages that can move once the host has waited.
  idle = FindIdlePages();
  supply.movable = idle.settled;
  if (got(TakeWithPages(lane, size, supply))) return attempt;
  supply.movable = idle.all;
  if (FindMoves(lane, size, supply)) attempt.wait_for = WithholdUnsettled(idle);
  supply.card_bytes = SIZE_MAX;
  attempt.card_ran_out = FindMoves(lane, size, supply).has_value();
  return attempt;
}

Allocation Heap::TakeAnyBacked(Lane& lane, std::size_t size) {
  std::optional<std::size_t> offset;
  Block* hole = lane.FindIf(size, [&](const Block& block) {
    offset = pages_->FindBacked(block.range(), size);
    return offset.has_value();
  });
  if (hole == nullptr) offset = pages_->FindBacked({blocks_.Tail(lane).offset, SIZE_MAX}, size);
  if (!offset) return {};
  return {Take(lane, {hole, *offset}, size), pages_->Translate({*offset, *offset + size})};
}

std::optional<PageMoves> Heap::FindMoves(const Lane& lane, std::size_t size,
                                         const Supply& supply) const {
  const std::size_t offset = blocks_.Find(lane, size).offset;
  return pages_->FindMoves({offset, offset + size}, blocks_.Tail(lane).offset, supply);
}

Allocation Heap::TakeWithPages(Lane& lane, std::size_t size, Supply& supply) {
  const std::optional<PageMoves> moves = FindMoves(lane, size, supply);
  if (!moves) return {};
  try {
    pages_->MovePages(*moves, size);
  } catch (const CardFull& full) {
    // Not all that the driver calls free can be had. The pages that were evicted are spares now.
    supply.card_bytes = std::min(supply.card_bytes, full.granted_bytes);
    std::erase_if(supply.movable,
                  [&](Range page) { return !pages_->mapped().contains(page.begin); });
    return {};
  }
  NotePeak();
  Spot spot = blocks_.Find(lane, size);
  if (spot.offset != moves->offset) spot = {nullptr, moves->offset};
  return {Take(lane, spot, size), pages_->Translate({spot.offset, spot.offset + size})};
}

// A library's free names no stream, so any stream may have work on what it had.
void Heap::GuardLentPages() {
  if (lent_.end == 0) return;
  const Tickets work = order_.WorkOnGpu(context_);
  for (auto& [offset, page] : pages_->mapped()) {
    if (!page.withheld && lent_.Overlaps({offset, offset + page.size}))
      AddTickets(page.guard, work);
  }
  lent_ = kNothing;
}

Heap::IdlePages Heap::FindIdlePages() {
  GuardLentPages();
  order_.Refresh();
  IdlePages idle;
  const Block* first = blocks_.first();
  for (const auto& [offset, page] : pages_->mapped()) {
    const Range range{offset, offset + page.size};
    while (first != blocks_.top() && first->end() <= offset) first = first->after;
    Tickets work;
    AddTickets(work, page.guard);
    const Block* block = first;
    for (; block->free && block->offset < range.end; block = block->after) {
      if (!page.withheld) AddTicket(work, LaneOf(*block), block->epoch);
    }
    if (block != blocks_.top() && block->offset < range.end) continue;
    if (!AllSealed(work)) continue;  // nobody can wait for a stream that is capturing
    if (work.empty()) idle.settled.push_back(range);
    idle.all.push_back(range);
    idle.work.push_back(std::move(work));
  }
  return idle;
}

Tickets Heap::WithholdUnsettled(const IdlePages& idle) {
  Tickets work;
  for (std::size_t i = 0; i < idle.all.size(); ++i) {
    const auto page = pages_->mapped().find(idle.all[i].begin);
    if (idle.work[i].empty() || page == pages_->mapped().end()) continue;
    page->second.guard = idle.work[i];
    page->second.withheld = true;
    AddTickets(work, idle.work[i]);
  }
  pages_->Reindex();
  return work;
}

void Heap::RemoveWaiter() {
  if (--waiters_ > 0) return;
  for (auto& [offset, page] : pages_->mapped()) page.withheld = false;
  pages_->Reindex();
}

std::size_t Heap::Release(std::span<const Range> pages) {
  const std::size_t reserved_before = pages_->reserved();
  pages_->Evict(pages);
  while (pages_->ReleaseSpare(0)) continue;
  NotePeak();
  return reserved_before - pages_->reserved();
}

std::vector<LiveBlock> Heap::LiveBlocks() const {
  std::vector<LiveBlock> live;
  for (const Block* block = blocks_.first(); block != blocks_.top(); block = block->after) {
    if (block->free || (block->marks & kFreed) != 0) continue;
    live.push_back({pages_->Translate(block->range()), block->size, LaneOf(*block).handle()});
  }
  return live;
}

std::size_t Heap::LargestAllocation() {
  std::size_t bytes =
      std::min(pages_->headroom(), context_.ReadFreeBytes()) + pages_->spare_bytes();
  for (const Range page : FindIdlePages().all) bytes += page.size();
  return RoundDown(bytes, pages_->granularity());
}

void Heap::set_limit(std::size_t limit_bytes) noexcept {
  counters_.limit_bytes.Set(limit_bytes);
  // Far above any card, and low enough that no sum of sizes overflows.
  pages_->set_limit(std::min(limit_bytes, std::size_t{1} << 60));
}

void Heap::NotePeak() noexcept {
  counters_.reserved_bytes.Set(pages_->reserved());
  counters_.peak_reserved_bytes.RaiseTo(pages_->reserved());
  counters_.remaps.Set(pages_->remaps());
}

}  // namespace gpustream
