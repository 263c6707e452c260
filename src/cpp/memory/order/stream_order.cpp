#include "memory/order/stream_order.hpp"

#include <algorithm>

namespace gpustream {
namespace {

// Thousands of closed streams may have work in flight, so routine polling takes them in turns.
constexpr std::size_t kLanesRefreshedAtOnce = 16;
constexpr std::size_t kLanesTriedForEachNewOne = 4;

// Whether a lane without live chunks may let go of the stream that it holds. If chunks are
// recorded on the stream, anybody else who has the stream may still queue work on them.
bool MayLetGo(const Lane& lane, bool even_if_open) {
  const StreamHold& hold = *lane.held();
  if (lane.recorded_chunks == 0) return even_if_open || hold.IsAbandoned();
  return hold.IsAbandoned() && !hold.stream()->IsCapturing() && hold.stream()->IsIdle();
}

void RefreshLane(Lane& lane) {
  if (!lane.HasUnfinishedWork()) return;
  if (lane.IsSealed(lane.latest_epoch())) {
    lane.Poll();
  } else {
    lane.SealWithEvent();
    if (lane.HasUnfinishedWork()) lane.Poll();
  }
}

}  // namespace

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
  claims();  // takes in what a sole lane has claimed
  for (std::size_t tries = std::min(lanes_.size(), kLanesTriedForEachNewOne); tries > 0; --tries) {
    next_to_drop_ %= lanes_.size();
    if (!TryToDrop(next_to_drop_, false)) ++next_to_drop_;
  }
  lanes_.push_back(std::make_shared<Lane>(stream));
  has_one_lane_ = lanes_.size() == 1;
  return *lanes_.back();
}

bool StreamOrder::TryToDrop(std::size_t index, bool even_if_open) {
  Lane& lane = *lanes_[index];
  if (lane.live_chunks > 0) return false;
  if (lane.held() && MayLetGo(lane, even_if_open)) lane.Detach();
  if (lane.held() || lane.parked != nullptr) return false;
  lane.Poll();
  if (lane.HasUnfinishedWork()) return false;
  recent_ = nullptr;
  lanes_.erase(lanes_.begin() + static_cast<std::ptrdiff_t>(index));
  has_one_lane_ = lanes_.size() == 1;
  return true;
}

void StreamOrder::DropStreams(bool all) {
  claims();
  for (std::size_t i = lanes_.size(); i-- > 0;) TryToDrop(i, all);
}

void StreamOrder::AddUse(Chunk* chunk, const std::shared_ptr<GpuStream>& stream) {
  if (chunk->lane->attached() && chunk->lane->Matches(*stream)) return;
  Uses& uses = uses_[chunk];
  chunk->has_uses = true;
  if (!Lane::CanHold(*stream)) {
    chunk->has_borrowed_uses = true;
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
    --other->recorded_chunks;
    return true;
  });
  uses.lanes.push_back(lane.shared_from_this());
  ++lane.recorded_chunks;
}

std::vector<std::shared_ptr<GpuStream>> StreamOrder::StreamsOf(Chunk* chunk) const {
  std::vector<std::shared_ptr<GpuStream>> streams;
  const Lane& home = *chunk->lane;
  if (home.held()) streams.push_back(home.held()->stream());
  if (const auto uses = uses_.find(chunk); uses != uses_.end()) {
    for (const auto& lane : uses->second.lanes) {
      if (lane->held() && lane.get() != &home) streams.push_back(lane->held()->stream());
    }
    streams.insert(streams.end(), uses->second.borrowed.begin(), uses->second.borrowed.end());
  }
  return streams;
}

std::optional<Tickets> StreamOrder::MarkUses(Lane& home, const Uses& uses) {
  Tickets work;
  if (home.held()) AddTicket(work, home, home.Stamp());
  for (const auto& lane : uses.lanes) {
    if (!lane->held()) continue;
    const std::uint64_t epoch = lane->StampNow(*lane->held()->stream());
    AddTicket(work, *lane,
              epoch != 0 ? epoch : lane->Stamp());  // sealed once the capture has ended
  }
  for (const auto& stream : uses.borrowed) {
    Lane& lane = LaneFor(*stream);
    const std::uint64_t epoch = lane.StampNow(*stream);
    if (epoch == 0) return std::nullopt;  // it may be gone before its capture ends
    AddTicket(work, lane, epoch);
  }
  return work;
}

bool StreamOrder::ClaimExactly(Chunk* chunk) noexcept {
  Lane& home = *chunk->lane;
  if (!chunk->has_uses) {
    return CleanUp([&] {
      for (const Chunk* piece = chunk; piece != nullptr; piece = piece->next) {
        claims().Set(piece->range(), home, home.Stamp());
      }
    });
  }
  const auto uses = uses_.extract(chunk);
  chunk->has_uses = chunk->has_borrowed_uses = false;
  bool claimed = false;
  const auto claim = [&] {
    const std::optional<Tickets> work = MarkUses(home, uses.mapped());
    if (!work) return;
    for (const Chunk* piece = chunk; piece != nullptr; piece = piece->next) {
      claims().Set(piece->range(), *work);
    }
    claimed = true;
  };
  try {
    claim();
  } catch (const std::exception&) {
    CleanUp(claim);  // the streams may be gone after this free
  }
  for (const auto& lane : uses.mapped().lanes) --lane->recorded_chunks;
  return claimed;
}

void StreamOrder::AddClaim(Range range, const Tickets& more) {
  Tickets work = WorkOn(range);
  AddTickets(work, more);
  claims().Set(range, std::move(work));
}

bool StreamOrder::HasStop(Taker taker, Range range) {
  return !ForEachStop(taker, range, [](Range /*claimed*/) { return false; });
}

bool StreamOrder::WereAllClaimantsBusy(const Lane& except) const noexcept {
  return std::ranges::all_of(lanes_, [&](const auto& lane) {
    return lane.get() == &except || !lane->HasUnfinishedWork() || lane->WasBusyAtLastLook();
  });
}

Tickets StreamOrder::WorkOn(Range range) {
  Tickets work;
  claims().ForEach(range, [&](Range /*claimed*/, const Tickets& more) {
    AddTickets(work, more);
    return true;
  });
  return work;
}

Tickets StreamOrder::AllWork() const {
  Tickets work;
  for (const auto& lane : lanes_) {
    if (lane->HasUnfinishedWork()) work.push_back({lane, lane->latest_epoch()});
  }
  return work;
}

bool StreamOrder::RefreshFor(const Lane& lane, Range range) {
  return claims().ForEach(range, [&](Range /*claimed*/, const Tickets& work) {
    return std::ranges::all_of(work, [&](const Ticket& ticket) {
      if (!Taker{&lane}.IsStoppedBy(ticket)) return true;
      RefreshLane(*ticket.lane);
      return ticket.HasPassed();
    });
  });
}

void StreamOrder::RefreshSome(const Lane& lane) {
  std::size_t budget = kLanesRefreshedAtOnce;
  for (std::size_t left = lanes_.size(); left > 0 && budget > 0; --left) {
    Lane& other = *lanes_[next_to_refresh_++ % lanes_.size()];
    if (&other == &lane || !other.HasUnfinishedWork()) continue;
    RefreshLane(other);
    --budget;
  }
}

void StreamOrder::Refresh(const Lane* except) {
  for (const auto& lane : lanes_) {
    if (lane.get() != except) RefreshLane(*lane);
  }
}

Tickets StreamOrder::SealOwnWork() {
  claims();
  Tickets work;
  for (const auto& lane : lanes_) {
    if (lane->attached()) AddTicket(work, *lane, lane->StampNow(*lane->held()->stream()));
  }
  return work;
}

bool StreamOrder::IsAnyStreamBusy(const Context& gpu, bool strictly) {
  const auto is_busy = [&](const std::shared_ptr<GpuStream>& stream) {
    if (stream->handle() == CU_STREAM_LEGACY && &stream->context()->primary() == &gpu.primary()) {
      return false;
    }
    return stream->IsCapturing() ? strictly : !stream->IsIdle();
  };
  claims();
  for (const auto& lane : lanes_) {
    if (!strictly && !lane->allocates()) continue;
    if (lane->attached() || (lane->held() && lane->recorded_chunks > 0)) {
      if (is_busy(lane->held()->stream())) return true;
    } else {
      RefreshLane(*lane);
      if (lane->HasUnfinishedWork()) return true;
    }
  }
  return std::ranges::any_of(uses_, [&](const auto& entry) {
    return std::ranges::any_of(entry.second.borrowed, is_busy);
  });
}

}  // namespace gpustream
