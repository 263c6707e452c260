// An allocator's state, and every decision that is made under its lock.
#pragma once

#include <memory>

#include "memory/allocator.hpp"
#include "memory/counters.hpp"
#include "memory/order/stream_order.hpp"
#include "memory/pages/pages.hpp"
#include "memory/spin_lock.hpp"

namespace gpustream {

// Nothing here waits: a method that needs queued work to finish returns tickets for it.
//
// Where a block goes does not depend on the limit or on which pages are mapped, as long as pages
// can be brought to it at once. So a repeated step repeats its addresses.
class Heap {
 public:
  // With neither a block nor work to wait for, memory has run out.
  struct Attempt {
    Allocation allocation;
    Tickets wait_for;
    bool card_ran_out = false;
  };

  // It holds no memory yet.
  Heap(Context& context, const AllocatorOptions& options);
  ~Heap() { pages_->ReleaseAll(); }

  // No driver call. `nbytes` is not 0.
  Allocation TryAllocate(std::size_t nbytes, const GpuStream& stream) {
    Lane* lane = order_.FindAttached(stream);
    if (lane == nullptr || nbytes > pages_->capacity()) return {};
    return TakeIfBacked(*lane, RoundUp(nbytes, kBlockAlignment));
  }
  // Unless `insist`, it stops short of waits of any kind if the card's memory is what it lacks.
  Attempt Allocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream, bool insist,
                   bool for_graph);

  void Free(Block* block) noexcept {
    counters_.in_use_bytes.Subtract(block->size);
    block->marks |= kFreed;
    if (block->lent.load(std::memory_order_relaxed)) {
      lent_ = {std::min(lent_.begin, block->offset), std::max(lent_.end, block->end())};
    }
    order_.Free(block);
  }
  std::vector<LiveBlock> LiveBlocks() const;
  std::size_t LargestAllocation();

  // Pages under no live block, in order: those that no work can touch, and all.
  struct IdlePages {
    std::vector<Range> settled;
    std::vector<Range> all;
    std::vector<Tickets> work;  // for each of `all`
  };
  IdlePages FindIdlePages();
  // Keeps new blocks off the pages that work can still touch. Returns that work.
  Tickets WithholdUnsettled(const IdlePages& idle);
  // Pages stay withheld until the last waiter leaves.
  void AddWaiter() noexcept { ++waiters_; }
  void RemoveWaiter();

  // Gives the spares and these pages back to the driver. Returns the bytes.
  std::size_t Release(std::span<const Range> pages);

  MemoryStats stats() const noexcept { return counters_.Read(); }
  Counters& counters() noexcept { return counters_; }
  void set_limit(std::size_t limit_bytes) noexcept;
  void NotePeak() noexcept;
  Allocation AllocateEmpty() noexcept {
    counters_.allocations.Add(1);
    return {&empty_, 0};
  }
  // It needs no lock, which reading the block's size would.
  bool IsEmpty(const Block* block) const noexcept { return block == &empty_; }
  Pages& pages() noexcept { return *pages_; }
  StreamOrder& order() noexcept { return order_; }

  SpinLock lock;
  bool closed = false;

 private:
  static constexpr std::uint8_t kFreed = StreamOrder::kHasUses << 1;
  static constexpr Range kNothing{SIZE_MAX, 0};

  Allocation TakeIfBacked(Lane& lane, std::size_t size) {
    const Spot spot = blocks_.Find(lane, size);
    if (const CUdeviceptr address = pages_->Translate({spot.offset, spot.offset + size})) {
      return {Take(lane, spot, size), address};
    }
    // No region can be brought to the block, so the block goes to a region.
    return pages_->backing() == Backing::kRegions ? TakeAnyBacked(lane, size) : Allocation{};
  }

  Block* Take(Lane& lane, Spot spot, std::size_t size) {
    blocks_.Reserve();
    ++lane.live_blocks;
    counters_.allocations.Add(1);
    counters_.in_use_bytes.Add(size);
    counters_.peak_in_use_bytes.RaiseTo(counters_.in_use_bytes.get());
    return blocks_.Take(lane, spot, size);
  }

  Attempt Search(Lane& lane, GpuStream& stream, std::size_t size, bool insist);
  Allocation TakeAnyBacked(Lane& lane, std::size_t size);
  Allocation TakeWithPages(Lane& lane, std::size_t size, Supply& supply);
  std::optional<PageMoves> FindMoves(const Lane& lane, std::size_t size,
                                     const Supply& supply) const;
  void GuardLentPages();

  Context& context_;
  std::unique_ptr<Pages> pages_;
  Counters counters_;
  Range lent_ = kNothing;  // spans the lent blocks that were freed since GuardLentPages
  int waiters_ = 0;
  Blocks blocks_;
  StreamOrder order_{blocks_};
  Block empty_;
};

}  // namespace gpustream
