// Which stream may have which free block, and after what.
#pragma once

#include <deque>
#include <memory>
#include <unordered_map>
#include <vector>

#include "memory/order/lane.hpp"

namespace gpustream {

// A stream allocates only from its own lane. Other lanes' blocks move there once their work has
// passed, or behind an event. Nothing here waits on the host.
class StreamOrder {
 public:
  explicit StreamOrder(Blocks& blocks);

  // Null unless the stream can use its lane with no driver call.
  Lane* FindAttached(const GpuStream& stream) noexcept {
    return recent_->IsAttachedTo(stream) ? recent_ : FindAttachedSlowly(stream);
  }
  Lane& Attach(const std::shared_ptr<GpuStream>& stream);

  void AddUse(Block* block, const std::shared_ptr<GpuStream>& stream);
  // The streams that may have work on a live block, its own first.
  std::vector<std::shared_ptr<GpuStream>> StreamsOf(Block* block) const;
  void Free(Block* block) noexcept {
    if ((block->marks & kHasUses) != 0) [[unlikely]] {
      FreeAfterUses(block);
    } else {
      PutBack(block, LaneOf(*block).Stamp());
    }
  }

  // Learns how far every stream but that of `except` has got.
  void Refresh(const Lane* except = nullptr);

  // These move free blocks to `lane`: one of `size` whose work has passed; all such; then, making
  // `stream` wait, one of `size`; and all. They return whether they moved any.
  bool TakePassed(Lane& lane, std::size_t size);
  bool TakeAllPassed(Lane& lane);
  bool TakeBusy(Lane& lane, GpuStream& stream, std::size_t size);
  bool TakeAllBusy(Lane& lane, GpuStream& stream);

  // The work that keeps freed blocks from being free.
  Tickets PendingWork() const;
  // All work that is known to touch a freed block.
  Tickets AllWork() const;
  // The work queued so far on the default stream and on all our streams of the GPU.
  Tickets WorkOnGpu(Context& gpu);

  // Lets go of the streams that no live block needs: all, or those that nobody else holds.
  void DropStreams(bool all);

  static constexpr std::uint8_t kHasUses = 1;  // in Block::marks

 private:
  // The other streams of a live block.
  struct Uses {
    // One that no longer holds its stream is finished with the block.
    std::vector<std::shared_ptr<Lane>> lanes;
    std::vector<std::shared_ptr<GpuStream>> borrowed;  // those that no lane can hold
  };

  // A freed block that other streams may still be using.
  struct Pending {
    Block* block;
    std::uint64_t epoch;
    Tickets uses;
  };

  void PutBack(Block* block, std::uint64_t epoch) noexcept {
    --LaneOf(*block).live_blocks;
    blocks_.Put(block, epoch);
  }

  Lane* FindAttachedSlowly(const GpuStream& stream) noexcept;
  Lane& LaneFor(const GpuStream& stream);
  void FreeAfterUses(Block* block) noexcept;
  void FreeAfter(Block* block, const Uses& uses);
  Block* FindFit(const Lane& lane, std::size_t size) const noexcept;

  Blocks& blocks_;
  std::vector<std::shared_ptr<Lane>> lanes_;  // the first is of no stream
  Lane* recent_;
  std::unordered_map<Block*, Uses> uses_;
  std::deque<Pending> pending_;
};

}  // namespace gpustream
