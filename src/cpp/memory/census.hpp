// The heaps of the process. Only opening, resizing, trimming, destruction and running out of
// memory come here, and never with a heap's lock held.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "memory/heap.hpp"

namespace gpustream {

inline bool WorkWillNeverRun(const DriverError& error) noexcept {
  return IsSticky(error.code()) || error.code() == CUDA_ERROR_DEINITIALIZED;
}

class Census {
 public:
  static Census& Get();

  void Add(Heap& heap);
  void Remove(Heap& heap);
  // Destroys the heap of a destroyed allocator, as soon as no other device's work can touch it.
  void Bury(std::unique_ptr<Heap> heap, Clearance clearance);
  // Returns whether any such heap is left.
  bool DestroyClearedOrphans() noexcept;

  std::size_t SumOnGpu(const Context& context, Counter Counters::* figure);
  // Takes back the idle pages of the other growing heaps on its GPU. It waits for no work.
  void ReclaimFor(const Heap& heap);
  static void Reclaim(Heap& heap);

  // Returns whether any heap has surplus pages left.
  bool ReleaseClearedSurplus();
  // Call it after a resize that leaves surplus pages.
  void NoteSurplus() noexcept;
  // Waits until the GPU has no surplus, or until a Waiter's patience has passed after `since`.
  void WaitForSurplus(const Context& gpu, Deadline since);
  Deadline last_surplus_at() const noexcept { return last_surplus_at_; }

 private:
  struct Orphan {
    std::unique_ptr<Heap> heap;
    Clearance clearance;
  };

  // Has a thread go on releasing surplus pages and orphans until there are none.
  void SweepInBackground() noexcept;
  bool Sweep() noexcept;
  void EndSweeps() noexcept;

  std::shared_mutex mutex_;  // shared, so that a slow visit to one heap holds up no other
  std::vector<Heap*> heaps_;
  // Held while an orphan is destroyed, so that the next thread finds its memory back on the card.
  std::mutex orphans_mutex_;
  std::list<Orphan> orphans_;
  std::atomic<Deadline> last_surplus_at_;
  std::atomic<int> sweeps_asked_ = 0;
  std::atomic<bool> sweeping_ = false;
  std::atomic<bool> exiting_ = false;
};

// Takes a heap out of the Census, waits for its own work, and buries it. `title` is its device's.
void DestroyAfterWork(std::unique_ptr<Heap> heap, const std::string& title) noexcept;

}  // namespace gpustream
