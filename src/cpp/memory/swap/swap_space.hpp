// The pinned host memory in which models sleep.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "memory/host_pool.hpp"
#include "memory/size_text.hpp"

namespace gpustream {

// It lends slabs of one size, which stay pinned when they come back. Any slab therefore serves any
// model, and no more is ever pinned than was once lent.
class SwapSpace : public std::enable_shared_from_this<SwapSpace> {
 public:
  static constexpr std::size_t kSlabBytes = std::size_t{32} << 20;

  SwapSpace(std::shared_ptr<Context> context, std::size_t budget_bytes)
      : pool_(std::make_shared<HostPool>(std::move(context))), budget_bytes_(budget_bytes) {}

  // Throws OutOfMemoryError if the budget or the host has no room for all of them.
  std::vector<std::shared_ptr<char>> Take(std::size_t count) {
    const std::lock_guard lock(taking_);
    if (const std::size_t lent = lent_; (lent + count) * kSlabBytes > budget_bytes_) {
      throw OutOfMemoryError("Swapping needs " + RoundedSizeText(count * kSlabBytes) +
                             " more of pinned host memory, and has " +
                             RoundedSizeText(lent * kSlabBytes) + " in use of a swap_space of " +
                             RoundedSizeText(budget_bytes_));
    }
    std::vector<std::shared_ptr<char>> slabs;
    while (slabs.size() < count) {
      std::shared_ptr<HostChunk> chunk = pool_->Allocate(kSlabBytes);
      ++lent_;
      slabs.emplace_back(static_cast<char*>(chunk->data()),
                         [chunk, space = shared_from_this()](char* /*data*/) mutable {
                           chunk.reset();
                           --std::exchange(space, nullptr)->lent_;
                         });
    }
    return slabs;
  }

  void Trim() { pool_->Trim(); }

 private:
  const std::shared_ptr<HostPool> pool_;
  const std::size_t budget_bytes_;
  std::mutex taking_;
  std::atomic<std::size_t> lent_ = 0;
};

}  // namespace gpustream
