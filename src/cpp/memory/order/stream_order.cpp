#include "memory/order/stream_order.hpp"

#include <algorithm>

#include "stream/registry.hpp"

namespace gpustream {
namespace {

// Whether a lane without live blocks may let go of the stream that it holds. A stream that blocks
// are recorded on may get more work on them for as long as anybody else has it.
bool MayLetGo(const Lane& lane, bool even_if_open) {
  const StreamHold& hold = *lane.held();
  if (lane.recorded_blocks == 0) return even_if_open || hold.IsAbandoned();
  return hold.IsAbandoned() && !hold.stream()->IsCapturing() && hold.stream()->IsIdle();
}

// After its stream has been made to wait for `tickets`, the epoch of `lane` that implies them.
std::uint64_t Follow(Lane& lane, GpuStream& stream, const Tickets& tickets) {
  for (const Ticket& ticket : tickets) {
    if (ticket.lane.get() != &lane) ticket.lane->Precede(stream, ticket.epoch);
  }
  const std::uint64_t epoch = lane.held() ? lane.Stamp() : lane.StampNow(stream);
  if (epoch == 0) throw ConfigError("the stream began a graph capture during an allocation");
  return epoch;
}

}  // namespace

StreamOrder::StreamOrder(Blocks& blocks)
    : blocks_(blocks), lanes_{std::make_shared<Lane>()}, recent_(lanes_.front().get()) {}

Lane* StreamOrder::FindAttachedSlowly(const GpuStream& stream) noexcept {
  for (const auto& lane : lanes_) {
    if (lane->attached() && lane->Matches(stream)) return recent_ = lane.get();
  }
  return nullptr;
}

Lane& StreamOrder::LaneFor(const GpuStream& stream) {
  for (const auto& lane : lanes_) {
    if (lane->Matches(stream)) return *lane;
  }
  DropStreams(false);
  return *lanes_.emplace_back(std::make_shared<Lane>(stream));
}

Lane& StreamOrder::Attach(const std::shared_ptr<GpuStream>& stream) {
  Lane& lane = LaneFor(*stream);
  lane.Attach(stream);
  return lane;
}

void StreamOrder::DropStreams(bool all) {
  recent_ = lanes_.front().get();
  for (std::size_t i = lanes_.size() - 1; i > 0; --i) {
    Lane& lane = *lanes_[i];
    if (lane.live_blocks > 0) continue;
    if (lane.held() && MayLetGo(lane, all)) lane.Detach();
    if (lane.held()) continue;
    lane.Poll();
    if (!lane.HasPassed(lane.latest_epoch())) continue;
    blocks_.TransferAll(lane, *lanes_.front(), 0);
    lanes_.erase(lanes_.begin() + static_cast<std::ptrdiff_t>(i));
  }
}

void StreamOrder::AddUse(Block* block, const std::shared_ptr<GpuStream>& stream) {
  if (LaneOf(*block).attached() && LaneOf(*block).Matches(*stream)) return;
  Uses& uses = uses_[block];
  block->marks |= kHasUses;
  if (!Lane::CanHold(*stream)) {
    const bool known = std::ranges::any_of(uses.borrowed, [&](const auto& use) {
      return use->handle() == stream->handle() &&
             &use->context()->primary() == &stream->context()->primary();
    });
    if (!known) uses.borrowed.push_back(stream);
    return;
  }
  Lane& lane = LaneFor(*stream);
  lane.Hold(stream);
  if (std::ranges::count(uses.lanes, &lane, &std::shared_ptr<Lane>::get) > 0) return;
  std::erase_if(uses.lanes, [](const auto& other) {
    if (other->held()) return false;
    --other->recorded_blocks;
    return true;
  });
  uses.lanes.push_back(lane.shared_from_this());
  ++lane.recorded_blocks;
}

std::vector<std::shared_ptr<GpuStream>> StreamOrder::StreamsOf(Block* block) const {
  std::vector<std::shared_ptr<GpuStream>> streams;
  const Lane& home = LaneOf(*block);
  if (home.held()) streams.push_back(home.held()->stream());
  if (const auto uses = uses_.find(block); uses != uses_.end()) {
    for (const auto& lane : uses->second.lanes) {
      if (lane->held() && lane.get() != &home) streams.push_back(lane->held()->stream());
    }
    streams.insert(streams.end(), uses->second.borrowed.begin(), uses->second.borrowed.end());
  }
  return streams;
}

void StreamOrder::FreeAfter(Block* block, const Uses& uses) {
  Lane& home = LaneOf(*block);
  Pending pending{block, home.held() ? home.Stamp() : 0, {}};
  const auto follow = [&](Lane& lane, std::uint64_t epoch) {
    if (&lane == &home) {
      pending.epoch = epoch;
    } else {
      AddTicket(pending.uses, lane, epoch);
    }
  };
  for (const auto& lane : uses.lanes) {
    if (!lane->held()) continue;
    const std::uint64_t epoch = lane->StampNow(*lane->held()->stream());
    follow(*lane, epoch != 0 ? epoch : lane->Stamp());  // sealed once the capture has ended
  }
  for (const auto& stream : uses.borrowed) {
    Lane& lane = LaneFor(*stream);
    const std::uint64_t epoch = lane.StampNow(*stream);
    if (epoch == 0) return;  // it may be gone before its capture ends, so the block stays taken
    follow(lane, epoch);
  }
  if (AllPassed(pending.uses)) {
    PutBack(block, pending.epoch);
  } else {
    pending_.push_back(std::move(pending));
  }
}

void StreamOrder::FreeAfterUses(Block* block) noexcept {
  const auto uses = uses_.extract(block);
  // There is no later chance. If the second try fails too, the block stays taken, which is safe.
  try {
    FreeAfter(block, uses.mapped());
  } catch (const std::exception&) {
    CleanUp([&] { FreeAfter(block, uses.mapped()); });
  }
  for (const auto& lane : uses.mapped().lanes) --lane->recorded_blocks;
  for (; !pending_.empty() && AllPassed(pending_.front().uses); pending_.pop_front()) {
    PutBack(pending_.front().block, pending_.front().epoch);
  }
}

void StreamOrder::Refresh(const Lane* except) {
  for (const auto& lane : lanes_) {
    if (lane.get() == except) continue;
    lane->SealWithEvent();
    lane->Poll();
  }
  std::erase_if(pending_, [&](const Pending& pending) {
    if (!AllPassed(pending.uses)) return false;
    PutBack(pending.block, pending.epoch);
    return true;
  });
}

Block* StreamOrder::FindFit(const Lane& lane, std::size_t size) const noexcept {
  if (Block* hole = lane.FindFit(size)) return hole;
  Block* last = blocks_.last();
  return last->free && last->owner == &lane ? last : nullptr;
}

bool StreamOrder::TakePassed(Lane& lane, std::size_t size) {
  Block* best = nullptr;
  for (const auto& other : lanes_) {
    Block* block = other.get() == &lane ? nullptr : FindFit(*other, size);
    if (block == nullptr || !other->HasPassed(block->epoch)) continue;
    if (best == nullptr || best == blocks_.last()) best = block;
  }
  if (best == nullptr) return false;
  blocks_.Reserve();
  blocks_.Transfer(best, lane, 0, size);
  return true;
}

bool StreamOrder::TakeAllPassed(Lane& lane) {
  bool moved = false;
  for (Block* block = blocks_.first(); block != blocks_.top(); block = block->after) {
    if (!block->free || block->owner == &lane || !LaneOf(*block).HasPassed(block->epoch)) continue;
    block = blocks_.Transfer(block, lane, 0);
    moved = true;
  }
  return moved;
}

bool StreamOrder::TakeBusy(Lane& lane, GpuStream& stream, std::size_t size) {
  for (const auto& other : lanes_) {
    Block* block = other.get() == &lane ? nullptr : FindFit(*other, size);
    if (block == nullptr || block->size < size || !other->IsSealed(block->epoch)) continue;
    blocks_.Reserve();
    blocks_.Transfer(block, lane, Follow(lane, stream, {{other, block->epoch}}), size);
    return true;
  }
  return false;
}

bool StreamOrder::TakeAllBusy(Lane& lane, GpuStream& stream) {
  const auto can_take_block = [&](const Block* block) {
    return block->free && block->owner != &lane && LaneOf(*block).IsSealed(block->epoch);
  };
  const auto can_take_pending = [&](const Pending& pending) {
    const Lane& home = LaneOf(*pending.block);
    return AllSealed(pending.uses) && (&home == &lane || home.IsSealed(pending.epoch));
  };
  bool any = false;
  Tickets work;
  for (Block* block = blocks_.first(); block != blocks_.top(); block = block->after) {
    if (!can_take_block(block)) continue;
    AddTicket(work, LaneOf(*block), block->epoch);
    any = true;
  }
  for (const Pending& pending : pending_) {
    if (!can_take_pending(pending)) continue;
    AddTickets(work, pending.uses);
    AddTicket(work, LaneOf(*pending.block), pending.epoch);
    any = true;
  }
  if (!any) return false;

  // Follow may seal `lane`, which makes only its own work eligible, and that needs no wait.
  const std::uint64_t epoch = Follow(lane, stream, work);
  for (Block* block = blocks_.first(); block != blocks_.top(); block = block->after) {
    if (can_take_block(block)) block = blocks_.Transfer(block, lane, epoch);
  }
  std::erase_if(pending_, [&](const Pending& pending) {
    if (!can_take_pending(pending)) return false;
    --LaneOf(*pending.block).live_blocks;
    pending.block->owner = &lane;
    blocks_.Put(pending.block, epoch);
    return true;
  });
  return true;
}

Tickets StreamOrder::PendingWork() const {
  Tickets work;
  for (const Pending& pending : pending_) {
    if (AllSealed(pending.uses)) AddTickets(work, pending.uses);
  }
  return work;
}

Tickets StreamOrder::AllWork() const {
  Tickets work;
  for (const auto& lane : lanes_) AddTicket(work, *lane, lane->latest_epoch());
  return work;
}

Tickets StreamOrder::WorkOnGpu(Context& gpu) {
  auto streams = StreamRegistry::Get().StreamsOnGpu(gpu);
  streams.push_back(GpuStream::FromHandle(gpu, nullptr));
  Tickets work;
  for (const auto& stream : streams) {
    // Not LaneFor, which may drop the lane that the caller is allocating in.
    auto lane = std::ranges::find_if(lanes_, [&](const auto& l) { return l->Matches(*stream); });
    if (lane == lanes_.end()) lane = lanes_.insert(lane, std::make_shared<Lane>(*stream));
    AddTicket(work, **lane, (*lane)->StampNow(*stream));  // a capturing stream is passed over
  }
  return work;
}

}  // namespace gpustream
