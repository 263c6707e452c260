// One virtual device's memory: stream-ordered chunks under a hard cap.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "stream/stream.hpp"

namespace gpustream {

struct MemoryStats {
  std::size_t limit_bytes = 0;
  std::size_t in_use_bytes = 0;
  std::size_t reserved_bytes = 0;
  std::size_t peak_in_use_bytes = 0;
  std::size_t peak_reserved_bytes = 0;
  std::uint64_t allocations = 0;
  std::uint64_t remaps = 0;
  std::uint64_t refusals = 0;     // allocations that ran out of memory
  std::size_t surplus_bytes = 0;  // given up in a shrink, and still on the card
  std::size_t swapped_bytes = 0;  // in use, but on the host
  std::uint64_t swap_outs = 0;
};

struct LiveAllocation {
  CUdeviceptr address = 0;
  std::size_t nbytes = 0;     // with its padding
  CUstream stream = nullptr;  // that it was allocated on
};

// What ran out.
enum class Shortage : std::uint8_t { kCap, kCard, kAddresses };

// An allocator's refusal.
class DeviceOutOfMemory : public OutOfMemoryError {
 public:
  DeviceOutOfMemory(const std::string& message, std::string name, Shortage what_ran_out,
                    std::size_t requested, const MemoryStats& stats)
      : OutOfMemoryError(message),
        device(std::move(name)),
        shortage(what_ran_out),
        requested_bytes(requested),
        in_use_bytes(stats.in_use_bytes),
        limit_bytes(stats.limit_bytes) {}

  std::string device;
  Shortage shortage;
  std::size_t requested_bytes;  // the size of the allocation, or the new limit
  std::size_t in_use_bytes;
  std::size_t limit_bytes;
};

enum class Backing : std::uint8_t { kAuto, kVirtualMemory, kRegions };

class Swappable;
class Swapper;

struct AllocatorOptions {
  std::string name;
  std::size_t limit_bytes = 0;
  bool grow = false;
  Backing backing = Backing::kAuto;
  std::string label{};  // messages show it after the name
  // Without a swapper, it neither has swappable memory nor takes the room of any.
  std::shared_ptr<Swapper> swapper{};
  int rank = 0;  // in swapping, where lower is more urgent
  std::weak_ptr<StreamSet> streams{};
};

struct Chunk;
class Heap;

// A chunk and its address. An empty allocation has address 0 and still has to be freed.
struct Allocation {
  Chunk* chunk = nullptr;
  CUdeviceptr address = 0;
};

// What else an allocation asks for.
struct Terms {
  // The caller has called EnableSwapping, and has a Hold.
  bool swappable = false;
  // For other devices' blocks, on a full card. Those may need a lock that the caller has.
  bool waits_for_blocks = true;
};

// Whom a new block lets go first, on a full card.
enum class GivesWay : std::uint8_t {
  kNever,         // they may be waiting for its thread
  kToOpenBlocks,  // of other models, if the card could not hold the temporaries of both
  kToWaitersToo,  // that want its device's room
};

struct Holder {
  std::thread::id thread = std::this_thread::get_id();
  // Of a coroutine, between its steps. It counts only while the memory is on the card, and not
  // against a thread that the coroutine may be waiting for. Swapper::Request has the rule.
  bool is_soft = false;

  std::chrono::steady_clock::time_point since{};

  bool operator==(const Holder& other) const noexcept {
    return thread == other.thread && is_soft == other.is_soft;
  }
};

// While one lives, its device's swappable memory stays on the card. An empty one holds nothing.
class Hold {
 public:
  Hold() = default;
  Hold(Hold&&) noexcept = default;
  Hold& operator=(Hold&&) = delete;
  ~Hold();

 private:
  friend class Allocator;
  Hold(std::shared_ptr<Swappable> device, Holder holder) noexcept
      : device_(std::move(device)), holder_(holder) {}

  std::shared_ptr<Swappable> device_;
  Holder holder_;
};

// Every method may be called from any thread. It must outlive its chunks.
class Allocator {
 public:
  struct NewLimit {
    Allocator* allocator;
    std::size_t limit_bytes;
  };

  // Without `grow` it takes its whole limit now, or throws OutOfMemoryError.
  Allocator(std::shared_ptr<Context> context, const AllocatorOptions& options);
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  // Waits for the work that was queued on its chunks.
  ~Allocator();

  // The fast path: it neither calls the driver nor waits. A null chunk means "call Allocate".
  Allocation TryAllocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                         Terms terms = {});
  // With virtual memory, it waits on the host only if it needs pages that a shrink has left on the
  // card, or if swapping is in use. Without virtual memory, it may also wait until idle regions can
  // be freed.
  Allocation Allocate(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                      Terms terms = {});
  // For a graph, so `stream` may be capturing. No queued work can touch the chunk, except what
  // `stream` had queued when its capture began. May wait for the device's own work.
  Allocation AllocateForGraph(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                              Terms terms = {});
  // Call it just before `stream` may begin to capture. AllocateForGraph then also keeps clear of
  // the work that `stream` had queued before the capture.
  void PrepareForCapture(const std::shared_ptr<GpuStream>& stream);
  // The fast path of Free. False means "call Free".
  bool TryFree(Chunk* chunk) noexcept;
  // Never waits for queued work. It waits for another thread's driver calls on this allocator only
  // if the chunk was used on a library's stream, which has to be marked while it is still there.
  void Free(Chunk* chunk) noexcept;
  // Like Free, but it never waits for another thread. For a free that was already put off.
  void FreeSoon(Chunk* chunk) noexcept;

  // The chunk is used on `stream` too, until it is freed.
  void RecordStream(Chunk* chunk, const std::shared_ptr<GpuStream>& stream);
  // The streams that may have work on a live chunk, its own first.
  std::vector<std::shared_ptr<GpuStream>> StreamsOf(Chunk* chunk) const;
  // A library has the chunk, and may use it on streams that it never names. It takes no lock.
  void MarkLent(Chunk* chunk) noexcept;

  // Gives unused pages back to the driver if the device grows. Returns the bytes released. It
  // waits for the device's own work. It keeps a page that another device's work may touch.
  std::size_t Trim();
  // Releases all that is unused. Live chunks stay valid; allocating throws ClosedError.
  void Close();
  // All or nothing. It waits for the devices' own work on freed chunks. Pages that other work may
  // touch stop counting at once and go later, unless the card cannot do without them.
  static void SetLimits(std::span<const NewLimit> limits);

  // These are in swap/sleeping.cpp. The first throws ConfigError if the device cannot swap.
  void EnableSwapping();
  bool swaps() const noexcept;
  // Nothing if that may take a wait.
  std::optional<Hold> TryHold(GivesWay gives_way);
  // A soft hold. Nothing if the caller is to give way for longer than it has `waited`.
  std::optional<Hold> TryHoldSoftly(std::chrono::nanoseconds waited);
  bool IsAway() const noexcept;
  // Brings back all that has left, or throws and brings back none.
  Hold Wake(GivesWay gives_way = GivesWay::kNever);
  // The same in a thread of its own, for a coroutine that is in blocks of the `enclosing` devices.
  void WakeForCoroutine(std::span<const Allocator* const> enclosing);
  // Sends all swappable memory to the host, or throws and leaves it where it was.
  void Sleep();
  // A swappable chunk stays on the card from now on.
  void Keep(Chunk* chunk);
  // What the card would gain if the other devices' models were swapped out.
  std::size_t CountOthersSwappableBytes() const;
  void TrimSwapSpace();

  // It takes no lock and makes no driver call. A chunk that Free left to another thread is in use
  // until that thread has freed it, which FinishFrees waits for.
  MemoryStats Stats() const;
  bool HasUnfinishedFrees() const noexcept;
  void FinishFrees() const;
  void ResetPeaks();
  // Largest first.
  std::vector<LiveAllocation> LiveAllocations(std::size_t most = SIZE_MAX) const;
  // The largest size that Allocate would not refuse now.
  std::size_t LargestAllocation() const;
  std::size_t granularity_bytes() const noexcept;
  Backing backing() const noexcept;

  // What all allocators of this process hold on the GPU of `context`.
  static std::size_t ReservedOnGpu(const Context& context);

 private:
  class CapLock;

  // Null until swapping is enabled.
  Heap* second_heap() const noexcept;
  std::vector<Heap*> heaps() const;
  Heap& HeapFor(bool swappable) const noexcept;
  void NoteAllocated(Heap& heap, Chunk& chunk) noexcept;

  Allocation AllocateSlowly(std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                            Terms terms, bool for_graph);
  // Without a chunk, it sets what ran out.
  Allocation SearchHeap(Heap& heap, std::size_t nbytes, const std::shared_ptr<GpuStream>& stream,
                        bool for_graph, Shortage& shortage);
  // Swaps other devices out until the card has `nbytes` free, and more than it has now. If it
  // cannot, it returns why not, or an empty text if swapping is not in use.
  std::optional<std::string> SwapOutOthers(std::size_t nbytes, bool waits_for_blocks,
                                           Deadline since);
  Hold BringBack(std::chrono::nanoseconds spares_coroutines_for,
                 std::vector<const Swappable*> blocked);

  static std::size_t ReleaseIdlePages(Heap& heap, bool patient);
  [[noreturn]] void ThrowOutOfMemory(const std::string& action, Shortage shortage,
                                     std::size_t request_bytes, std::string why = "") const;

  const std::shared_ptr<Context> context_;
  const std::string name_;
  const std::string title_;  // the name with the label
  const std::shared_ptr<Swapper> swapper_;
  const int rank_;
  std::unique_ptr<Heap> heap_;
  std::shared_ptr<Swappable> swappable_;  // null if it cannot swap
};

}  // namespace gpustream
