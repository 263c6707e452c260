// The heaps of the process. Only opening, trimming, destruction and running out of memory come
// here, and never with a heap's lock held.
#pragma once

#include <list>
#include <memory>
#include <mutex>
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
  // Destroys the heap of a destroyed allocator, as soon as no other tenant's work can touch it.
  void Bury(std::unique_ptr<Heap> heap, Clearance clearance);
  void DestroyClearedOrphans() noexcept;

  std::size_t ReservedOnGpu(const Context& context);
  // Takes back the idle pages of the other growing heaps on its GPU. It does not wait.
  void ReclaimFor(const Heap& heap);

 private:
  struct Orphan {
    std::unique_ptr<Heap> heap;
    Clearance clearance;
  };

  std::mutex mutex_;
  std::vector<Heap*> heaps_;
  std::mutex orphans_mutex_;
  std::list<Orphan> orphans_;
};

}  // namespace gpustream
