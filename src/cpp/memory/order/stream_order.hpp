// Which stream may have which free memory, and after what.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "memory/order/claims.hpp"

namespace gpustream {

// Whose unfinished work a stream is ready to wait for, behind an event.
enum class WaitFor : std::uint8_t { kNobody, kOwnStreams, kAnyStream };

// A stream in search of memory. Its own lane's claims are never in its way.
struct Taker {
  const Lane* lane;
  WaitFor wait_for = WaitFor::kNobody;

  bool IsStoppedBy(const Ticket& ticket) const noexcept {
    if (ticket.lane.get() == lane || ticket.HasPassed()) return false;
    if (wait_for == WaitFor::kNobody || !ticket.IsSealed()) return true;
    return wait_for == WaitFor::kOwnStreams && !ticket.lane->allocates();
  }
};

// Nothing here waits on the host.
class StreamOrder {
 public:
  // Null unless the stream can use its lane with no driver call.
  Lane* FindAttached(const GpuStream& stream) noexcept {
    return recent_ != nullptr && recent_->IsAttachedTo(stream) ? recent_
                                                               : FindAttachedSlowly(stream);
  }
  Lane& LaneFor(const GpuStream& stream);
  const std::vector<std::shared_ptr<Lane>>& lanes() const noexcept { return lanes_; }

  void AddUse(Chunk* chunk, const std::shared_ptr<GpuStream>& stream);
  // The streams that may have work on a live chunk, its own first.
  std::vector<std::shared_ptr<GpuStream>> StreamsOf(Chunk* chunk) const;
  // Claims the pieces of a chunk for the work queued on its streams. False if that work cannot be
  // marked, and the memory must never be used again.
  bool Claim(Chunk* chunk) noexcept {
    if (!has_one_lane_ || chunk->has_uses || chunk->next != nullptr) return ClaimExactly(chunk);
    chunk->lane->Stamp();
    claimed_by_sole_lane_.Span(chunk->range());
    return true;
  }
  // Adds to the work that may touch a freed range.
  void AddClaim(Range range, const Tickets& more);
  // Drops the claims on addresses at which new memory has been mapped.
  void DropClaims(Range range) { claims().Erase(range); }

  // These go by what is known, and make no driver call.
  bool IsOpenTo(const Lane& lane, Range range) { return has_one_lane_ || !HasStop({&lane}, range); }
  // Calls `visit` with each stretch of `range` that is open to the taker, while it returns true.
  template <typename Visit>
  void ForEachOpen(Taker taker, Range range, Visit&& visit) {
    std::size_t begin = range.begin;
    const bool goes_on = ForEachStop(taker, range, [&](Range claimed) {
      const Range open{std::exchange(begin, claimed.end), claimed.begin};
      return open.begin >= open.end || visit(open);
    });
    if (goes_on && begin < range.end) visit(Range{begin, range.end});
  }
  // Whether each other lane that has claims was busy at the last look.
  bool WereAllClaimantsBusy(const Lane& except) const noexcept;
  Tickets WorkOn(Range range);
  // All work that may touch freed memory.
  Tickets AllWork() const;

  // These learn how far streams have got: those that keep `lane` from `range`, until one is busy;
  // the next few but `lane`; and all but `except`.
  bool RefreshFor(const Lane& lane, Range range);
  void RefreshSome(const Lane& lane);
  void Refresh(const Lane* except = nullptr);
  // The work queued so far on the streams that allocate here, unless they are capturing.
  Tickets SealOwnWork();
  // Whether a stream that allocates here has unfinished work. `strictly` adds the streams that were
  // only recorded, and takes a capture for work. It passes over the default stream of `gpu`.
  bool IsAnyStreamBusy(const Context& gpu, bool strictly);

  // Lets go of the streams that no live chunk needs: all, or those that nobody else holds.
  void DropStreams(bool all);

 private:
  // The other streams of a live chunk.
  struct Uses {
    // A lane that no longer holds its stream can queue no more work on the chunk.
    std::vector<std::shared_ptr<Lane>> lanes;
    std::vector<std::shared_ptr<GpuStream>> borrowed;  // those that no lane can hold
  };

  template <typename Visit>
  bool ForEachStop(Taker taker, Range range, Visit&& visit) {
    return claims().ForEach(range, [&](Range claimed, const Tickets& work) {
      const auto stops = [&](const Ticket& ticket) { return taker.IsStoppedBy(ticket); };
      return std::ranges::none_of(work, stops) || visit(claimed);
    });
  }

  Claims& claims() {
    if (claimed_by_sole_lane_ != kNoRange) [[unlikely]] {
      Lane& sole = *lanes_.front();
      claims_.Set(claimed_by_sole_lane_, sole, sole.latest_epoch());
      claimed_by_sole_lane_ = kNoRange;
    }
    return claims_;
  }

  [[gnu::noinline]] bool HasStop(Taker taker, Range range);
  Lane* FindAttachedSlowly(const GpuStream& stream) noexcept;
  bool ClaimExactly(Chunk* chunk) noexcept;
  std::optional<Tickets> MarkUses(Lane& home, const Uses& uses);
  bool TryToDrop(std::size_t index, bool even_if_open);

  Lane* recent_ = nullptr;
  // A lane that is alone need not say what exactly it freed, which keeps a free to a few stores.
  bool has_one_lane_ = false;
  Range claimed_by_sole_lane_ = kNoRange;
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::size_t next_to_refresh_ = 0;
  std::size_t next_to_drop_ = 0;
  Claims claims_;
  std::unordered_map<Chunk*, Uses> uses_;
};

}  // namespace gpustream
