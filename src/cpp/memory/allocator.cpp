#include "memory/allocator.hpp"

#include <mutex>
#include <vector>

#include "memory/heap.hpp"
#include "memory/size_text.hpp"
#include "memory/waiter.hpp"

namespace gpustream {
namespace {

constexpr std::size_t kBlocksNamed = 5;

// Every allocator of the process. Only opening, destruction and running out of memory come here,
// and never with a heap's lock held.
struct Census {
  std::mutex mutex;
  std::vector<const Allocator*> allocators;
};

Census& GetCensus() {
  static Census& census = *new Census;  // outlives static destructors
  return census;
}

void RefuseIfClosed(const Heap& heap, const std::string& name) {
  if (heap.closed) throw ClosedError(name + " is closed");
}

// Whether no work can touch the heap's memory any more.
bool Drain(Heap& heap) {
  Waiter waiter(heap);
  try {
    {
      const std::lock_guard lock(heap.lock);
      heap.FindIdlePages();  // seals every epoch, and covers lent pages
      Tickets work = heap.order().AllWork();
      if (!AllSealed(work)) return false;
      waiter.Expect(std::move(work));
    }
    waiter.WaitForAll();
    return true;
  } catch (const DriverError& error) {
    return IsSticky(error.code()) || error.code() == CUDA_ERROR_DEINITIALIZED;
  }
}

}  // namespace

Allocator::Allocator(std::shared_ptr<Context> context, const AllocatorOptions& options)
    : context_(std::move(context)),
      name_(options.name),
      heap_(std::make_unique<Heap>(*context_, options)) {
  Pages& pages = heap_->pages();
  const auto fill = [&] { return pages.headroom() <= context_->ReadFreeBytes() && pages.Fill(); };
  try {
    if (!options.grow && !fill()) {
      ReclaimFromNeighbours();
      if (!fill()) throw CardFull(0);
    }
    pages.MapSpares();
  } catch (const CardFull&) {
    pages.ReleaseAll();
    ThrowOutOfMemory("reserve its limit of " + SizeText(options.limit_bytes), true,
                     options.limit_bytes);
  }
  heap_->NotePeak();
  const std::lock_guard lock(GetCensus().mutex);
  GetCensus().allocators.push_back(this);
}

Allocator::~Allocator() {
  bool drained = false;
  if (!InForkedChild()) {
    {
      const std::lock_guard lock(GetCensus().mutex);
      std::erase(GetCensus().allocators, this);
    }
    const InterruptScope uninterruptible(nullptr);
    CleanUp([&] {
      for (int attempt = 0; attempt < 2 && !drained; ++attempt) drained = Drain(*heap_);
      if (!drained) throw Error(name_ + " keeps its memory: work on it may still be running");
    });
  }
  // Unmapping under running work would end all CUDA work in the process.
  if (!drained) heap_.release();  // NOLINT(bugprone-unused-return-value)
}

Allocation Allocator::TryAllocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream) {
  Heap& heap = *heap_;
  if (InForkedChild() || !heap.lock.try_lock()) return {};
  const std::lock_guard lock(heap.lock, std::adopt_lock);
  if (heap.closed || nbytes == 0) return {};
  return heap.TryAllocate(nbytes, *stream);
}

Allocation Allocator::Allocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream) {
  if (const Allocation allocation = TryAllocate(nbytes, stream); allocation.block != nullptr) {
    return allocation;
  }
  return AllocateSlowly(nbytes, stream, false);
}

Allocation Allocator::AllocateForGraph(std::size_t nbytes,
                                       const std::shared_ptr<GpuStream>& stream) {
  const Allocation allocation = AllocateSlowly(nbytes, stream, true);
  try {
    if (!stream->IsCapturing()) stream->Synchronize();
  } catch (...) {
    Free(allocation.block);
    throw;
  }
  return allocation;
}

Allocation Allocator::AllocateSlowly(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                                     bool for_graph) {
  RefuseInForkedChild();
  if (&stream->context()->primary() != &context_->primary()) {
    throw ConfigError(name_ + " cannot allocate on a stream of another GPU");
  }
  Waiter waiter(*heap_);
  for (bool asked_neighbours = false;;) {
    std::unique_lock lock(heap_->lock);
    RefuseIfClosed(*heap_, name_);
    if (nbytes == 0) return heap_->AllocateEmpty();
    if (const Allocation found = heap_->TryAllocate(nbytes, *stream); found.block != nullptr) {
      return found;
    }
    Heap::Attempt attempt = heap_->Allocate(nbytes, stream, asked_neighbours, for_graph);
    heap_->NotePeak();
    if (attempt.allocation.block != nullptr) return attempt.allocation;
    const bool must_wait = waiter.Expect(std::move(attempt.wait_for));
    const bool refused = !must_wait && (!attempt.card_ran_out || asked_neighbours);
    if (refused) heap_->counters().refusals.Add(1);
    lock.unlock();

    if (must_wait) {
      waiter.WaitForAny();
    } else if (attempt.card_ran_out && !std::exchange(asked_neighbours, true)) {
      ReclaimFromNeighbours();
    } else {
      ThrowOutOfMemory("allocate " + SizeText(nbytes), attempt.card_ran_out, nbytes);
    }
  }
}

void Allocator::PrepareForCapture() {
  RefuseInForkedChild();
  const std::lock_guard lock(heap_->lock);
  heap_->order().Refresh();
}

bool Allocator::TryFree(Block* block) noexcept {
  if (InForkedChild() || heap_->IsEmpty(block)) return true;
  Heap& heap = *heap_;
  if (!heap.lock.try_lock()) return false;
  const std::lock_guard lock(heap.lock, std::adopt_lock);
  if ((block->marks & StreamOrder::kHasUses) != 0) return false;
  heap.Free(block);
  return true;
}

void Allocator::Free(Block* block) noexcept {
  if (InForkedChild() || heap_->IsEmpty(block)) return;
  Heap& heap = *heap_;
  const std::lock_guard lock(heap.lock);
  heap.Free(block);
}

void Allocator::RecordStream(Block* block, const std::shared_ptr<GpuStream>& stream) {
  RefuseInForkedChild();
  if (&stream->driver() != &context_->driver()) {
    throw ConfigError("memory cannot be used on a stream of another host, real or simulated");
  }
  if (heap_->IsEmpty(block)) return;
  const std::lock_guard lock(heap_->lock);
  heap_->order().AddUse(block, stream);
}

std::vector<std::shared_ptr<GpuStream>> Allocator::StreamsOf(Block* block) const {
  RefuseInForkedChild();
  if (heap_->IsEmpty(block)) return {};
  const std::lock_guard lock(heap_->lock);
  return heap_->order().StreamsOf(block);
}

void Allocator::MarkLent(Block* block) noexcept {
  block->lent.store(true, std::memory_order_relaxed);
}

std::size_t Allocator::Trim() {
  RefuseInForkedChild();
  Waiter waiter(*heap_);
  std::size_t released_bytes = 0;
  // Blocks wait for their other streams, then pages for their blocks' own. Other threads may go on
  // freeing, so there is a last round.
  for (int rounds_left = 2;; --rounds_left) {
    std::unique_lock lock(heap_->lock);
    Tickets work;
    if (heap_->pages().growing()) {
      const Heap::IdlePages idle = heap_->FindIdlePages();
      released_bytes += heap_->Release(idle.settled);
      if (rounds_left > 0) {
        work = heap_->WithholdUnsettled(idle);
        AddTickets(work, heap_->order().PendingWork());
      }
    }
    if (!waiter.Expect(std::move(work))) {
      heap_->order().DropStreams(heap_->closed);
      return released_bytes;
    }
    lock.unlock();
    waiter.WaitForAll();
  }
}

void Allocator::Close() {
  if (InForkedChild()) return;
  {
    const std::lock_guard lock(heap_->lock);
    heap_->closed = true;
    heap_->pages().set_growing(true);
  }
  Trim();
}

MemoryStats Allocator::Stats() const {
  RefuseInForkedChild();
  return heap_->stats();
}

void Allocator::ResetPeaks() {
  RefuseInForkedChild();
  const std::lock_guard lock(heap_->lock);
  Counters& counters = heap_->counters();
  counters.peak_in_use_bytes.Set(counters.in_use_bytes.get());
  counters.peak_reserved_bytes.Set(counters.reserved_bytes.get());
}

std::vector<LiveBlock> Allocator::LiveBlocks(std::size_t most) const {
  RefuseInForkedChild();
  std::unique_lock lock(heap_->lock);
  std::vector<LiveBlock> blocks = heap_->LiveBlocks();
  lock.unlock();
  const auto end = blocks.begin() + static_cast<std::ptrdiff_t>(std::min(most, blocks.size()));
  std::partial_sort(blocks.begin(), end, blocks.end(), [](const LiveBlock& a, const LiveBlock& b) {
    return a.nbytes != b.nbytes ? a.nbytes > b.nbytes : a.address < b.address;
  });
  blocks.erase(end, blocks.end());
  return blocks;
}

std::size_t Allocator::LargestAllocation() const {
  RefuseInForkedChild();
  const std::lock_guard lock(heap_->lock);
  return heap_->closed ? 0 : heap_->LargestAllocation();
}

std::size_t Allocator::granularity_bytes() const noexcept { return heap_->pages().granularity(); }

Backing Allocator::backing() const noexcept { return heap_->pages().backing(); }

std::size_t Allocator::ReservedOnGpu(const Context& context) {
  RefuseInForkedChild();
  const std::lock_guard lock(GetCensus().mutex);
  std::size_t bytes = 0;
  for (const Allocator* allocator : GetCensus().allocators) {
    if (&allocator->context_->primary() == &context.primary()) {
      bytes += allocator->Stats().reserved_bytes;
    }
  }
  return bytes;
}

void Allocator::ReclaimFromNeighbours() const {
  const std::lock_guard census_lock(GetCensus().mutex);
  for (const Allocator* other : GetCensus().allocators) {
    if (other == this || &other->context_->primary() != &context_->primary()) continue;
    Heap& heap = *other->heap_;
    const std::lock_guard lock(heap.lock);
    if (heap.pages().growing()) heap.Release(heap.FindIdlePages().settled);
  }
}

void Allocator::ThrowOutOfMemory(const std::string& action, bool card_ran_out,
                                 std::size_t request_bytes) const {
  const MemoryStats stats = Stats();
  const std::size_t free_bytes = context_->ReadFreeBytes();
  const std::size_t total_bytes = context_->gpu().total_bytes;
  const std::size_t ours = ReservedOnGpu(*context_);
  const std::size_t capacity = RoundDown(stats.limit_bytes, granularity_bytes());
  std::string why;
  if (!card_ran_out && request_bytes <= capacity - std::min(capacity, stats.in_use_bytes)) {
    why = " The rest lies in gaps between live blocks, or is kept by a graph capture.";
  } else if (!card_ran_out && request_bytes <= stats.limit_bytes - stats.in_use_bytes) {
    why = " A limit is rounded down to a multiple of " + SizeText(granularity_bytes()) + ".";
  }
  std::string largest;
  for (const LiveBlock& block : LiveBlocks(kBlocksNamed)) {
    largest +=
        (largest.empty() ? " Its largest live blocks: " : ", ") + RoundedSizeText(block.nbytes);
  }
  if (!largest.empty()) why += largest + ".";
  throw DeviceOutOfMemory(
      name_ + " cannot " + action + ": " + (card_ran_out ? "the card" : "its cap") +
          " ran out. It has " + SizeText(stats.in_use_bytes) + " in use and " +
          SizeText(stats.reserved_bytes) + " reserved, and its limit is " +
          SizeText(stats.limit_bytes) + "." + why + " GPU " + std::to_string(context_->ordinal()) +
          " has " + SizeText(free_bytes) + " free of " + SizeText(total_bytes) +
          ": virtual devices hold " + SizeText(ours) + ", and " +
          SizeText(total_bytes - std::min(total_bytes, free_bytes + ours)) +
          " is outside the caps (CUDA contexts, other libraries and other processes).",
      name_, request_bytes, stats);
}

}  // namespace gpustream
