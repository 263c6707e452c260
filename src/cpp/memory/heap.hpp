// An allocator's state, all under one lock. README.md explains it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "memory/counters.hpp"
#include "memory/mailbox.hpp"
#include "memory/order/clearance.hpp"
#include "memory/order/stream_order.hpp"
#include "memory/pages/aliases.hpp"
#include "memory/spin_lock.hpp"

namespace gpustream {

// Part of a free chunk.
struct Spot {
  Chunk* hole = nullptr;
  Range range;
};

// Nothing here waits: a method that needs queued work to finish returns a clearance for it.
class Heap {
 public:
  // It holds no memory yet.
  Heap(Context& context, const AllocatorOptions& options);
  // A device's second heap, for its swappable memory.
  Heap(Context& context, std::unique_ptr<Pages> pages)
      : context_(context.shared_from_this()), pages_(std::move(pages)) {}
  ~Heap() { pages_->ReleaseAll(); }

  // No driver call. `nbytes` is not 0. If it gives nothing, a Search goes on.
  [[gnu::always_inline]] Allocation TryAllocate(std::size_t nbytes, GpuStream& stream) {
    Lane* lane = order_.FindAttached(stream);
    if (lane == nullptr || nbytes > pages_->capacity()) return {};
    if (lane->parked != nullptr) UnparkOwn(*lane, stream);
    const std::size_t size = RoundUp(nbytes, kChunkAlignment);
    Chunk* hole = chunks_.Find(size);
    if (hole == nullptr) return {};
    const Range range{hole->address, hole->address + size};
    if (!order_.IsOpenTo(*lane, range)) [[unlikely]] {
      return TryDetour(*lane, size);
    }
    return Take(*lane, {hole, range});
  }
  Allocation AllocateEmpty() noexcept {
    counters_.allocations.Add(1);
    return {&empty_, 0};
  }
  // It needs no lock, which reading the chunk's size would.
  bool IsEmpty(const Chunk* chunk) const noexcept { return chunk == &empty_; }

  void Free(Chunk* chunk) noexcept {
    const bool reusable = order_.Claim(chunk);
    Lane& lane = *std::exchange(chunk->lane, nullptr);
    --lane.live_chunks;
    if (chunk->next != nullptr || chunk->swappable || chunk->lent.load(std::memory_order_relaxed))
        [[unlikely]] {
      FreeUnusual(lane, chunk, reusable);
      return;
    }
    counters_.in_use_bytes.Subtract(chunk->size);
    if (reusable) chunks_.Put(chunk);
  }

  std::vector<LiveAllocation> LiveAllocations() const;
  std::size_t LargestAllocation();

  // Pages leave in two steps (withdrawal.cpp). They are withdrawn from the arena once no live chunk
  // lies on them, and evicted once they are cleared. Until then a search may restore them.
  std::size_t CountIdleBytes();
  void WithdrawIdlePages();
  void PollWithdrawn() { WhatWithdrawnAwait().Poll(); }
  Clearance WhatWithdrawnAwait() const;
  std::size_t withdrawn_bytes() const noexcept;
  std::size_t cleared_bytes() const noexcept;
  // The withdrawn pages on which the device's own work has finished, even if a guard has not.
  std::size_t finished_bytes() const noexcept;
  // Makes spares of cleared pages, the highest first, until no more than `floor_bytes` is mapped.
  void EvictCleared(std::size_t floor_bytes, std::size_t most_pages = SIZE_MAX);
  // Gives the cleared pages and the spares back to the driver. Returns the bytes.
  std::size_t ReleaseCleared(std::size_t most_pages = SIZE_MAX);
  // Restores pages of `least_page` bytes or more, the lowest first, until a hole has `hole_bytes`.
  bool RestoreWithdrawn(std::size_t hole_bytes = SIZE_MAX, std::size_t least_page = 0) noexcept;
  // Returns whether it stopped at `most_pages`.
  bool ReleaseClearedSurplus(std::size_t most_pages = SIZE_MAX);
  // What must have run before the heap is destroyed.
  Clearance WhatAllAwaits();

  // Puts the spares into the arena. May throw CardFull.
  void AdoptSpares();
  // Finished pages beyond the new limit become surplus. Surplus pages that fit in it count again.
  void set_limit(std::size_t limit_bytes) noexcept;
  // The part of the limit that the device's other heap has.
  void set_aside(std::size_t nbytes) noexcept;
  std::size_t aside_bytes() const noexcept { return aside_bytes_; }
  // Shows the pages' figures in the statistics. Call it before unlocking, if they may have changed.
  void Publish() noexcept;

  void Close() noexcept;

  bool MayReleasePages() const noexcept { return pages_->growing() && !in_transit; }
  bool closed() const noexcept { return closed_; }
  Context& context() const noexcept { return *context_; }
  Counters& counters() noexcept { return counters_; }
  Pages& pages() noexcept { return *pages_; }
  StreamOrder& order() noexcept { return order_; }

  SpinLock lock;
  Mailbox mailbox;
  // Only a second heap has these. Swapping may copy from any page of one that is in transit.
  std::function<void(Range)> on_free;
  bool in_transit = false;

 private:
  friend class Search;

  struct Stitched {
    Aliases::Alias* alias;
    CUdeviceptr address;
    std::size_t size;
  };

  struct Withdrawn {
    Chunk* page;
    Clearance clearance;
  };

  [[gnu::always_inline]] Allocation Take(Lane& lane, Spot spot) {
    chunks_.Reserve();
    Chunk* chunk = chunks_.Take(spot.hole, spot.range);
    CountAsLive(lane, chunk, chunk->size);
    return {chunk, chunk->address};
  }

  void CountAsLive(Lane& lane, Chunk* chunk, std::size_t size) noexcept {
    chunk->lane = &lane;
    ++lane.live_chunks;
    counters_.allocations.Add(1);
    counters_.in_use_bytes.Add(size);
    counters_.peak_in_use_bytes.RaiseTo(counters_.in_use_bytes.get());
  }

  [[gnu::noinline]] Allocation TryDetour(Lane& lane, std::size_t size);
  // The first place that is open to the taker, in the smallest hole that has one.
  Spot FindOpen(Taker taker, std::size_t size);
  // The stretches of free memory that are open to the taker and hold a whole page.
  std::vector<Spot> FindOpenPages(Taker taker);
  // A chunk that is stitched, lent or swappable.
  void FreeUnusual(Lane& lane, Chunk* chunk, bool reusable) noexcept;

  // In parking.cpp. A parked chunk is neither live nor free.
  static void Park(Lane& lane, Chunk* piece) noexcept;
  // Frees a lane's parked chunks, behind `work` as well as their claims.
  void Unpark(Lane& lane, const Tickets& work);
  // Frees a lane's parked chunks because its own stream is allocating again.
  void UnparkOwn(Lane& lane, GpuStream& stream);
  // Frees every parked chunk, behind the work of all the streams that allocate here, when the
  // memory is needed sooner. Returns whether any chunk was parked.
  bool UnparkAll();

  // What must have run before `range` is unmapped. `for_lent` is made on first need, to be shared.
  Clearance ClearanceFor(Range range, std::optional<Clearance>& for_lent);
  template <typename Predicate>
  std::size_t SumWithdrawnIf(Predicate counts) const noexcept;
  void FitSurplus() noexcept;
  void CheckInvariants() const noexcept;

  const std::shared_ptr<Context> context_;
  std::unique_ptr<Pages> pages_;
  bool closed_ = false;
  std::size_t aside_bytes_ = 0;
  Counters counters_;
  StreamOrder order_;
  Chunks chunks_;
  int detours_left_ = 0;   // until busy streams are asked again
  Range lent_ = kNoRange;  // spans all the lent chunks that were freed
  std::unordered_map<const Chunk*, Stitched> stitched_;  // by first piece
  std::optional<Clearance> condemned_aliases_await_;
  std::map<std::size_t, Withdrawn> withdrawn_;  // by address
  std::map<std::size_t, Withdrawn> surplus_;    // the same, but no search may restore them
  Chunk empty_;
};

}  // namespace gpustream
