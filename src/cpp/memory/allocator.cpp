#include "memory/allocator.hpp"

#include <mutex>
#include <vector>

#include "memory/cap_lock.hpp"
#include "memory/recovery.hpp"
#include "memory/search.hpp"
#include "memory/size_text.hpp"
#include "memory/swap/swapper.hpp"

namespace gpustream {
namespace {

constexpr std::size_t kAllocationsNamed = 5;

void RefuseIfClosed(const Heap& heap, const std::string& name) {
  if (heap.closed()) throw ClosedError(name + " is closed");
}

// Whether a request that the card has refused could fit once it has `surplus_bytes` more.
bool SurplusMayDo(Heap& heap, std::size_t nbytes, std::size_t surplus_bytes) {
  if (surplus_bytes == 0) return false;
  const std::size_t idle_bytes = heap.pages().reserved() - heap.counters().in_use_bytes.get();
  return nbytes <= idle_bytes + heap.pages().ReadCardBytes() + surplus_bytes;
}

// Adds the figures of a device's second heap to those of its first.
void Add(MemoryStats& stats, const MemoryStats& second) {
  stats.in_use_bytes = std::min(stats.in_use_bytes + second.in_use_bytes, stats.limit_bytes);
  stats.reserved_bytes = std::min(stats.reserved_bytes + second.reserved_bytes, stats.limit_bytes);
  stats.peak_in_use_bytes =
      std::max({stats.peak_in_use_bytes, second.peak_in_use_bytes, stats.in_use_bytes});
  stats.peak_reserved_bytes = std::max({stats.peak_reserved_bytes, second.peak_reserved_bytes,
                                        stats.reserved_bytes, stats.peak_in_use_bytes});
  stats.allocations += second.allocations;
  stats.refusals += second.refusals;
  stats.swapped_bytes = second.swapped_bytes;
  stats.swap_outs = second.swap_outs;
}

const char* NameOf(Shortage shortage) {
  if (shortage == Shortage::kAddresses) return "the driver's addresses";
  return shortage == Shortage::kCard ? "the card" : "its cap";
}

}  // namespace

Allocator::Allocator(std::shared_ptr<Context> context, const AllocatorOptions& options)
    : context_(std::move(context)),
      name_(options.name),
      title_(options.label.empty() ? name_ : name_ + " (" + options.label + ")"),
      swapper_(options.swapper),
      rank_(options.rank),
      heap_(std::make_unique<Heap>(*context_, options)) {
  Census& census = Census::Get();
  census.DestroyClearedOrphans();
  Pages& pages = heap_->pages();
  const auto fill = [&] { return pages.headroom() <= pages.ReadCardBytes() && pages.Fill(); };
  try {
    if (!options.grow && !fill()) {
      census.ReclaimFor(*heap_);
      if (!fill()) throw CardFull(0);
    }
    heap_->AdoptSpares();
  } catch (const CardFull&) {
    pages.ReleaseAll();
    ThrowOutOfMemory("reserve its limit of " + SizeText(options.limit_bytes), Shortage::kCard,
                     options.limit_bytes);
  }
  if (auto second = swapper_ && options.grow ? pages.MakeSwappable() : nullptr) {
    swappable_ = std::make_shared<Swappable>(*heap_, std::move(second), options, title_);
    swapper_->Add(swappable_);
  }
  heap_->Publish();
  census.Add(*heap_);
}

Allocator::~Allocator() {
  if (swappable_ && !InForkedChild()) swapper_->Remove(*swappable_);
  DestroyAfterWork(std::move(heap_), title_);
}

Heap* Allocator::second_heap() const noexcept {
  return swappable_ && swappable_->is_used ? &swappable_->heap() : nullptr;
}

std::vector<Heap*> Allocator::heaps() const {
  if (Heap* second = second_heap()) return {heap_.get(), second};
  return {heap_.get()};
}

Heap& Allocator::HeapFor(bool swappable) const noexcept {
  return swappable ? swappable_->heap() : *heap_;
}

// Under the heap's lock. Each heap keeps the peaks that the device reached when it allocated.
void Allocator::NoteAllocated(Heap& heap, Chunk& chunk) noexcept {
  Heap* second = second_heap();
  if (second == nullptr) return;
  chunk.swappable = &heap == second;
  heap.counters().peak_in_use_bytes.RaiseTo(heap_->counters().in_use_bytes.get() +
                                            second->counters().in_use_bytes.get());
}

Allocation Allocator::TryAllocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                                  Terms terms) {
  Heap& heap = HeapFor(terms.swappable);
  if (InForkedChild() || !heap.lock.try_lock()) return {};
  const std::lock_guard lock(heap.lock, std::adopt_lock);
  if (heap.closed() || nbytes == 0) return {};
  const Allocation allocation = heap.TryAllocate(nbytes, *stream);
  if (swappable_ && allocation.chunk != nullptr) NoteAllocated(heap, *allocation.chunk);
  return allocation;
}

Allocation Allocator::Allocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                               Terms terms) {
  const Allocation allocation = TryAllocate(nbytes, stream, terms);
  return allocation.chunk != nullptr ? allocation : AllocateSlowly(nbytes, stream, terms, false);
}

Allocation Allocator::AllocateForGraph(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                                       Terms terms) {
  const Allocation allocation = AllocateSlowly(nbytes, stream, terms, true);
  try {
    if (!stream->IsCapturing()) stream->Synchronize();
  } catch (...) {
    Free(allocation.chunk);
    throw;
  }
  return allocation;
}

Allocation Allocator::AllocateSlowly(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                                     Terms terms, bool for_graph) {
  RefuseInForkedChild();
  if (&stream->context()->primary() != &context_->primary()) {
    throw ConfigError(title_ + " cannot allocate on a stream of another GPU");
  }
  Heap& heap = HeapFor(terms.swappable && nbytes > 0);
  Heap* other = &heap == heap_.get() ? second_heap() : heap_.get();
  const Deadline since = std::chrono::steady_clock::now();
  Shortage shortage{};
  std::optional<std::string> why;
  const auto count_lacking_bytes = [&] {
    const std::lock_guard lock(heap.lock);
    return nbytes - std::min(nbytes, heap.CountIdleBytes());
  };
  while (!why) {
    if (swappable_ && swapper_->has_waiters()) {
      if (const std::size_t bytes = count_lacking_bytes())
        swapper_->LeaveRoomToWaiters(rank_, bytes);
    }
    const Allocation found = SearchHeap(heap, nbytes, stream, for_graph, shortage);
    if (found.chunk != nullptr) return found;
    if (shortage == Shortage::kCap && other != nullptr) {
      ReleaseIdlePages(*std::exchange(other, nullptr), true);
    } else if (shortage == Shortage::kCard) {
      why = SwapOutOthers(count_lacking_bytes(), terms.waits_for_blocks, since);
    } else {
      why = "";
    }
  }
  {
    const std::lock_guard lock(heap.lock);
    heap.counters().refusals.Add(1);
  }
  ThrowOutOfMemory("allocate " + SizeText(nbytes), shortage, nbytes, *why);
}

Allocation Allocator::SearchHeap(Heap& heap, std::size_t nbytes,
                                 const std::shared_ptr<GpuStream>& stream, bool for_graph,
                                 Shortage& shortage) {
  Waiter waiter(heap);
  // Requests keep coming, so they share one period of patience instead of each having its own.
  Recovery recovery({&waiter, 1}, Recovery::Patience::kFromLastShrink);
  const auto would_fit = [&](std::size_t surplus) { return SurplusMayDo(heap, nbytes, surplus); };
  for (;; recovery.TakeStep()) {
    const CapLock lock(*this);
    RefuseIfClosed(heap, title_);
    if (nbytes == 0) return heap.AllocateEmpty();
    // The fast path may have failed only because another thread had the lock.
    Search::Outcome outcome;
    if (!for_graph) outcome.allocation = heap.TryAllocate(nbytes, *stream);
    if (outcome.allocation.chunk == nullptr) {
      outcome = Search::Run(heap, {nbytes, stream, for_graph, recovery.asked_neighbours()});
    }
    if (outcome.allocation.chunk != nullptr) {
      NoteAllocated(heap, *outcome.allocation.chunk);
      lock.NotePeak();
      return outcome.allocation;
    }
    shortage = outcome.shortage;
    if (waiter.Expect(outcome.wait_for)) {
      recovery.PlanWait(waiter);
    } else if (!recovery.PlanRemedy(heap, shortage, would_fit)) {
      return {};
    }
  }
}

void Allocator::PrepareForCapture(const std::shared_ptr<GpuStream>& stream) {
  RefuseInForkedChild();
  for (Heap* heap : heaps()) {
    const std::lock_guard lock(heap->lock);
    // Attach the stream even if it never allocated here. It may have queued work on chunks that are
    // recorded on it, now or later, and that work cannot be marked once the capture has begun.
    heap->order().LaneFor(*stream).Attach(stream);
    heap->order().SealOwnWork();
  }
}

bool Allocator::TryFree(Chunk* chunk) noexcept {
  if (InForkedChild() || heap_->IsEmpty(chunk)) return true;
  Heap& heap = HeapFor(chunk->swappable);
  if (!heap.lock.try_lock()) return false;
  const std::lock_guard lock(heap.lock, std::adopt_lock);
  if (chunk->has_uses) return false;
  heap.Free(chunk);
  return true;
}

void Allocator::Free(Chunk* chunk) noexcept {
  if (InForkedChild() || heap_->IsEmpty(chunk)) return;
  Heap& heap = HeapFor(chunk->swappable);
  if (!heap.lock.try_lock()) [[unlikely]] {
    if (!chunk->has_borrowed_uses) return FreeSoon(chunk);
    heap.lock.lock();
  }
  const std::lock_guard lock(heap.lock, std::adopt_lock);
  heap.Free(chunk);
}

void Allocator::FreeSoon(Chunk* chunk) noexcept {
  if (InForkedChild() || heap_->IsEmpty(chunk)) return;
  Heap& heap = HeapFor(chunk->swappable);
  if (!heap.lock.lock_unless([&] { return heap.mailbox.Post(chunk); })) return;
  const std::lock_guard lock(heap.lock, std::adopt_lock);
  heap.Free(chunk);
}

void Allocator::RecordStream(Chunk* chunk, const std::shared_ptr<GpuStream>& stream) {
  RefuseInForkedChild();
  if (&stream->driver() != &context_->driver()) {
    throw ConfigError("memory cannot be used on a stream of another host, real or simulated");
  }
  if (heap_->IsEmpty(chunk)) return;
  Heap& heap = HeapFor(chunk->swappable);
  const std::lock_guard lock(heap.lock);
  heap.order().AddUse(chunk, stream);
}

std::vector<std::shared_ptr<GpuStream>> Allocator::StreamsOf(Chunk* chunk) const {
  RefuseInForkedChild();
  if (heap_->IsEmpty(chunk)) return {};
  Heap& heap = HeapFor(chunk->swappable);
  const std::lock_guard lock(heap.lock);
  return heap.order().StreamsOf(chunk);
}

void Allocator::MarkLent(Chunk* chunk) noexcept {
  chunk->lent.store(true, std::memory_order_relaxed);
}

std::size_t Allocator::Trim() {
  RefuseInForkedChild();
  std::size_t released_bytes = 0;
  for (Heap* heap : heaps()) released_bytes += ReleaseIdlePages(*heap, false);
  return released_bytes;
}

void Allocator::Close() {
  if (InForkedChild()) return;
  if (swappable_) swappable_->is_closed = true;
  for (Heap* heap : {heap_.get(), swappable_ ? &swappable_->heap() : nullptr}) {
    if (heap == nullptr) continue;
    const std::lock_guard lock(heap->lock);
    heap->Close();
  }
  // It waits for guards too, since no later trim may come.
  for (Heap* heap : heaps()) ReleaseIdlePages(*heap, true);
}

std::size_t Allocator::ReleaseIdlePages(Heap& heap, bool patient) {
  Census::Get().DestroyClearedOrphans();
  Waiter waiter(heap);
  std::size_t released_bytes = 0;
  for (int round = 0;; ++round) {
    bool must_wait = false;
    {
      const PagesLock lock(heap);
      heap.ReleaseClearedSurplus();
      if (heap.MayReleasePages()) {
        if (round == 0) heap.WithdrawIdlePages();  // once: other threads may go on freeing
        released_bytes += heap.ReleaseCleared();
        Clearance awaited = heap.WhatWithdrawnAwait();
        if (!patient) awaited.guards.clear();
        must_wait = (round == 0 || patient) && waiter.Expect(awaited);
      }
      if (!must_wait && round > 0) {
        heap.order().DropStreams(heap.closed());
        return released_bytes;
      }
    }
    if (must_wait) waiter.WaitForAll();
  }
}

MemoryStats Allocator::Stats() const {
  RefuseInForkedChild();
  MemoryStats stats = heap_->counters().Read();
  if (Heap* second = second_heap()) Add(stats, second->counters().Read());
  return stats;
}

bool Allocator::HasUnfinishedFrees() const noexcept {
  const Heap* second = second_heap();
  return heap_->mailbox.MayHoldAny() || (second != nullptr && second->mailbox.MayHoldAny());
}

void Allocator::FinishFrees() const {
  RefuseInForkedChild();
  for (Heap* heap : heaps()) const std::lock_guard lock(heap->lock);
}

void Allocator::ResetPeaks() {
  RefuseInForkedChild();
  const MemoryStats stats = Stats();
  for (Heap* heap : heaps()) {
    const std::lock_guard lock(heap->lock);
    heap->counters().peak_in_use_bytes.Set(stats.in_use_bytes);
    heap->counters().peak_reserved_bytes.Set(heap->counters().reserved_bytes.get());
  }
}

std::vector<LiveAllocation> Allocator::LiveAllocations(std::size_t most) const {
  RefuseInForkedChild();
  std::vector<LiveAllocation> chunks;
  for (Heap* heap : heaps()) {
    const std::lock_guard lock(heap->lock);
    std::ranges::copy(heap->LiveAllocations(), std::back_inserter(chunks));
  }
  const auto end = chunks.begin() + static_cast<std::ptrdiff_t>(std::min(most, chunks.size()));
  std::partial_sort(chunks.begin(), end, chunks.end(),
                    [](const LiveAllocation& a, const LiveAllocation& b) {
                      return a.nbytes != b.nbytes ? a.nbytes > b.nbytes : a.address < b.address;
                    });
  chunks.erase(end, chunks.end());
  return chunks;
}

std::size_t Allocator::LargestAllocation() const {
  RefuseInForkedChild();
  const CapLock lock(*this);
  return heap_->closed() ? 0 : heap_->LargestAllocation();
}

std::size_t Allocator::granularity_bytes() const noexcept { return heap_->pages().granularity(); }

Backing Allocator::backing() const noexcept { return heap_->pages().backing(); }

std::size_t Allocator::ReservedOnGpu(const Context& context) {
  return Census::Get().SumOnGpu(context, &Counters::reserved_bytes);
}

void Allocator::ThrowOutOfMemory(const std::string& action, Shortage shortage,
                                 std::size_t request_bytes, std::string why) const {
  const MemoryStats stats = Stats();
  const std::size_t free_bytes = context_->ReadFreeBytes();
  const std::size_t total_bytes = context_->gpu().total_bytes;
  const std::size_t ours = ReservedOnGpu(*context_);
  const std::size_t capacity = RoundDown(stats.limit_bytes, granularity_bytes());
  if (!why.empty()) why.insert(0, " ");
  if (shortage == Shortage::kCap &&
      request_bytes <= capacity - std::min(capacity, stats.in_use_bytes)) {
    why = " The rest lies in gaps between allocations, or is kept by a graph capture.";
  } else if (shortage == Shortage::kCap &&
             request_bytes <= stats.limit_bytes - stats.in_use_bytes) {
    why = " A limit is rounded down to a multiple of " + SizeText(granularity_bytes()) + ".";
  }
  if (const std::size_t surplus = Census::Get().SumOnGpu(*context_, &Counters::surplus_bytes);
      shortage == Shortage::kCard && surplus > 0) {
    why += " Devices that have shrunk give back " + SizeText(surplus) +
           " once the work that was queued then has run.";
  }
  if (stats.swapped_bytes > 0) {
    why +=
        " Of what is in use, " + RoundedSizeText(stats.swapped_bytes) + " is asleep on the host.";
  }
  std::string largest;
  for (const LiveAllocation& live : LiveAllocations(kAllocationsNamed)) {
    largest +=
        (largest.empty() ? " Its largest allocations: " : ", ") + RoundedSizeText(live.nbytes);
  }
  if (!largest.empty()) why += largest + ".";
  throw DeviceOutOfMemory(
      title_ + " cannot " + action + ": " + NameOf(shortage) + " ran out. It has " +
          SizeText(stats.in_use_bytes) + " in use and " + SizeText(stats.reserved_bytes) +
          " reserved, and its limit is " + SizeText(stats.limit_bytes) + "." + why + " GPU " +
          std::to_string(context_->ordinal()) + " has " + SizeText(free_bytes) + " free of " +
          SizeText(total_bytes) + ": virtual devices hold " + SizeText(ours) + ", and " +
          SizeText(total_bytes - std::min(total_bytes, free_bytes + ours)) +
          " is outside the caps (CUDA contexts, other libraries and other processes).",
      name_, shortage, request_bytes, stats);
}

}  // namespace gpustream
