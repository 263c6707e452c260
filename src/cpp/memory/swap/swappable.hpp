// The part of a growing device's memory that may leave the card. README.md explains it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "memory/heap.hpp"
#include "memory/swap/swap_space.hpp"

namespace gpustream {

class Swappable : public std::enable_shared_from_this<Swappable> {
 public:
  // The host's copy of a range. It keeps its slab.
  struct Saved {
    Range range;
    std::shared_ptr<char> data;
  };

  // `main` is the device's other heap. Only calls under the Swapper's mutex look at it.
  Swappable(Heap& main, std::unique_ptr<Pages> pages, const AllocatorOptions& options,
            std::string device_title);
  Swappable(const Swappable&) = delete;
  Swappable& operator=(const Swappable&) = delete;
  ~Swappable();

  Heap& heap() const noexcept { return *heap_; }

  // While the memory is asleep or on its way out, only a soft hold can be had. Otherwise it fails
  // only with `gives_way`, if a waiter wants the room.
  bool TryHold(Holder holder, bool gives_way);
  void LetGo(Holder holder) noexcept;
  bool Has(Holder holder);
  // Without the soft ones.
  std::ptrdiff_t CountHolds();
  bool IsHeld(bool even_softly = true);
  bool HasHoldFromBefore(Deadline time);
  // The pages under a live chunk stay until it is freed. The caller has a hold.
  void Keep(const Chunk& chunk);
  bool IsKept(const Chunk& chunk);

  // These are for the Swapper, under its mutex.
  std::size_t CountAwayBytes();
  // What could leave.
  std::size_t CountMovableBytes();
  // What the other heap may come to give back: guarded pages, and with `all` every page.
  std::size_t CountOtherBytes(bool all);
  // At most, as it does not look for whole pages.
  std::size_t CountIdleBytes() const noexcept;
  // What the other heap has had at most, beyond what it has now.
  std::size_t CountTemporariesToCome() const noexcept;
  void ReleaseIdlePages();
  // If it has no holder and no unfinished work, a number for TryClaim. Of the default stream's
  // work, which may never end, only that counts which was queued at some moment after `since`.
  std::optional<std::uint64_t> CheckIdle(Deadline since, bool spares_coroutines);
  // Keeps holders out until EndTransit, unless one has come since CheckIdle.
  bool TryClaim(std::uint64_t checked);

  // These are for the one Transfer of the GPU.
  void BeginTransit() noexcept;
  void EndTransit() noexcept;
  // Chooses pages of `nbytes` in all, or as many as there are, and finds room for their data on the
  // host. The host's copy counts from now on, unless it is cancelled.
  std::vector<Range> PlanDeparture(std::size_t nbytes, SwapSpace& space);
  void CancelDeparture(Range page) noexcept;
  std::vector<Range> AbsentPages();
  // Neighbours are merged, so that each takes one copy.
  std::vector<Saved> SavedOn(Range page);
  void Vacate(Range page);
  // Gives an absent page memory again. False if the card is full.
  bool TryRefill(Range page);
  // All absent pages have their data back.
  void Arrive();

  const std::string title;
  const int rank;
  std::atomic<bool> is_used = false;     // a swappable block has been entered
  std::atomic<bool> is_closed = false;   // nothing leaves any more, as no block could bring it back
  std::atomic<bool> is_asleep = false;   // or in transit
  std::atomic<bool> is_wanted = false;   // by a waiter
  std::atomic<bool> is_awaited = false;  // a block of its own waits to begin
  std::atomic<Deadline> last_used_at;

 private:
  // Call these under the heap's lock.
  void Forget(Range range) noexcept;
  std::vector<Range> MovablePages() const;
  std::vector<Range> LiveRangesOn(const std::vector<Range>& pages) const;

  bool HasDefaultStreamPassed(Deadline since, std::uint64_t holds);

  Heap& main_;
  std::unique_ptr<Heap> heap_;
  const std::weak_ptr<StreamSet> streams_;

  SpinLock holders_lock_;
  std::vector<Holder> holders_;  // the oldest first
  std::uint64_t holds_ = 0;      // that were ever taken

  std::optional<GpuEvent> default_work_;
  Deadline default_marked_at_ = Deadline::min();
  std::uint64_t default_marked_after_ = 0;  // this many holds

  // Under the heap's lock. The data of an absent page is on the host, whether or not it has memory.
  std::set<CUdeviceptr> absent_;
  std::map<CUdeviceptr, Saved> saved_;  // each lies in one chunk, one page and one slab
  std::map<CUdeviceptr, Range> kept_;
  std::weak_ptr<char> open_slab_;  // the next departure fills it up
  std::size_t open_slab_used_ = 0;
  bool has_left_ = false;  // since it was last awake
};

}  // namespace gpustream
