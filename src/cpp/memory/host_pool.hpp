// Pinned host memory. Pinning is slow, and unpinning waits for every tenant's kernels. So blocks
// stay cached until the host runs out, or until a trim finds the GPU idle.
#pragma once

#include <cstddef>
#include <deque>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "stream/stream.hpp"

namespace gpustream {

// Knows the copies that are queued on it, and outlives them.
class HostBlock {
 public:
  HostBlock(std::shared_ptr<Context> context, std::size_t capacity_bytes);
  HostBlock(const HostBlock&) = delete;
  HostBlock& operator=(const HostBlock&) = delete;
  ~HostBlock();

  // The block that holds all of this range, if a pool of this driver has handed one out.
  static std::shared_ptr<HostBlock> Containing(const Driver& driver, const void* data,
                                               std::size_t nbytes);

  void* data() const noexcept { return data_; }
  std::size_t capacity_bytes() const noexcept { return capacity_bytes_; }

  // Call it after enqueuing a copy.
  void RecordUse(const std::shared_ptr<GpuStream>& stream);
  bool IsIdle();
  // Of the latest copy that is not known to have run, or null.
  CUstream LastStream();

 private:
  struct Use {
    std::weak_ptr<GpuStream> stream;
    CUstream handle;
    std::unique_ptr<GpuEvent> end;
  };

  void ForgetFinishedUses();

  std::shared_ptr<Context> context_;
  std::size_t capacity_bytes_;
  void* data_ = nullptr;
  std::mutex mutex_;
  std::list<Use> uses_;  // oldest first
};

class HostPool : public std::enable_shared_from_this<HostPool> {
 public:
  explicit HostPool(std::shared_ptr<Context> context) noexcept : context_(std::move(context)) {}

  // The block comes back to the pool with its last reference.
  std::shared_ptr<HostBlock> Allocate(std::size_t nbytes);
  // Unpins the cached blocks, unless a stream of the GPU has work that this would wait for.
  void Trim();
  // From now on a block is unpinned as soon as it comes back and its copies have run.
  void Close();

 private:
  // Blocks of one size that were last used on one stream, so the first is the first to be idle.
  struct Queue {
    CUstream stream;
    std::deque<std::unique_ptr<HostBlock>> blocks;
  };

  std::unique_ptr<HostBlock> TakeCached(std::size_t capacity_bytes);
  void TakeBack(std::unique_ptr<HostBlock> block);
  void UnpinIdle();

  std::shared_ptr<Context> context_;
  std::mutex mutex_;
  std::map<std::size_t, std::list<Queue>> cached_;  // by capacity; no queue is empty
  bool closed_ = false;
};

}  // namespace gpustream
