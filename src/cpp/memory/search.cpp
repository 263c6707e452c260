#include "memory/search.hpp"

#include <algorithm>
#include <utility>

#include "memory/invariant.hpp"
#include "memory/stitch.hpp"

namespace gpustream {
namespace {

constexpr int kDetoursBetweenPolls = 64;
// A lane with parked chunks is never dropped, so streams that come and go would pile up.
constexpr std::size_t kMostLanesThatPark = 64;
// This is eight times the pages of a large device. Each mapping costs the driver a little memory.
constexpr std::size_t kMostAliasMappings = 16384;

}  // namespace

Search::Outcome Search::Run(Heap& heap, const Request& request) {
  Pages& pages = heap.pages();
  if (request.nbytes > pages.capacity() - heap.counters().in_use_bytes.get()) return {};
  if (request.nbytes > heap.context().gpu().total_bytes) return {{}, {}, Shortage::kCard};
  const ContextScope scope(heap.context());
  const bool capturing = request.stream->IsCapturing();
  if (capturing && !request.for_graph) {
    throw ConfigError(
        "cannot allocate on a stream that is capturing a CUDA graph: allocate before the capture");
  }
  Lane& lane = heap.order().LaneFor(*request.stream);
  Search search(heap, lane, request, capturing);
  if (capturing) {  // the graph may be launched on any stream, ahead of this one's earlier work
    lane.Poll();
    AddTicket(search.outcome_.wait_for.work, lane, lane.sealed_epoch());
    if (!search.outcome_.wait_for.HasPassed()) return search.outcome_;
  }
  lane.Attach(request.stream);
  if (lane.parked != nullptr) heap.UnparkOwn(lane, *request.stream);
  if (heap.order().lanes().size() > kMostLanesThatPark) heap.UnparkAll();
  try {
    search.RunStages();
  } catch (...) {
    CleanUp([&] { pages.Fill(); });
    throw;
  }
  if (Chunk* chunk = search.outcome_.allocation.chunk) heap.order().AddUse(chunk, request.stream);
  return std::move(search.outcome_);
}

Search::Search(Heap& heap, Lane& lane, const Request& request, bool capturing)
    : heap_(heap),
      pages_(heap.pages()),
      order_(heap.order()),
      lane_(lane),
      request_(request),
      size_(RoundUp(request.nbytes, kChunkAlignment)),
      capturing_(capturing) {}

bool Search::RunStages() {
  return TakeFirstChoice() || TakeAnotherHole() || TakeWithdrawnPages() || StitchAroundClaims() ||
         TakeNewPages() || StitchOpenPages() || TakeParkedChunks() || LeaveItToNeighbours() ||
         TakeBehindEvents(WaitFor::kOwnStreams) || TakeBehindEvents(WaitFor::kAnyStream) ||
         ReplaceIdleRegions();
}

// Where the chunk would go if there were one stream. So idle streams change no address.
bool Search::TakeFirstChoice() {
  Chunk* hole = heap_.chunks_.Find(size_);
  if (hole == nullptr) return false;
  const Range range{hole->address, hole->address + size_};
  claims_are_in_the_way_ = !order_.RefreshFor(lane_, range);
  heap_.detours_left_ = claims_are_in_the_way_ ? kDetoursBetweenPolls : 0;
  if (!claims_are_in_the_way_) outcome_.allocation = heap_.Take(lane_, {hole, range});
  return !claims_are_in_the_way_;
}

bool Search::TakeAnotherHole() {
  order_.RefreshSome(lane_);
  return TakeHole(WaitFor::kNobody);
}

bool Search::TakeWithdrawnPages() {
  try {
    heap_.AdoptSpares();  // left by a call that failed
  } catch (const CardFull& full) {
    NoteRefusal(full);
  }
  // A region that is too small is of no use, and may be on its way out for this very request.
  const std::size_t least_page = pages_.aliases() != nullptr ? 0 : size_;
  do {
    if (TakeHole(WaitFor::kNobody)) return true;
  } while (heap_.RestoreWithdrawn(size_, least_page));
  return false;
}

// The heap has a hole that fits, so it would not have grown if there were only one stream. Another
// stream's small claim in that hole must not make it grow by the size of a large chunk.
bool Search::StitchAroundClaims() {
  return claims_are_in_the_way_ && Stitch(WaitFor::kNobody, false);
}

bool Search::TakeNewPages() {
  if (pages_.headroom() == 0) return false;
  std::size_t needed = size_;
  if (const Chunk* tail = heap_.chunks_.tail()) {
    order_.ForEachOpen({&lane_}, tail->range(), [&](Range open) {
      if (open.end == tail->end() && pages_.CanExtend(open.end, size_ - open.size())) {
        needed -= open.size();
      }
      return true;
    });
  }
  return AddPages(needed) && TakeHole(WaitFor::kNobody);
}

bool Search::StitchOpenPages() {
  order_.Refresh(&lane_);
  return TakeHole(WaitFor::kNobody) || Stitch(WaitFor::kNobody, true);
}

bool Search::TakeParkedChunks() { return heap_.UnparkAll() && RunStages(); }

bool Search::LeaveItToNeighbours() {
  if (request_.asked_neighbours || Room() >= pages_.headroom()) return false;
  if (outcome_.shortage == Shortage::kCap) outcome_.shortage = Shortage::kCard;
  return true;
}

// Memory that other streams still use: this stream waits for them, and the host does not.
bool Search::TakeBehindEvents(WaitFor wait_for) {
  return TakeHole(wait_for) || Stitch(wait_for, true);
}

// Regions cannot be stitched, so idle ones go back to the driver to make room for a larger one.
bool Search::ReplaceIdleRegions() {
  const std::size_t idle_bytes = heap_.CountIdleBytes() + heap_.withdrawn_bytes();
  if (pages_.aliases() == nullptr && size_ <= idle_bytes + Room()) {
    heap_.WithdrawIdlePages();
    heap_.PollWithdrawn();
    if (size_ > heap_.cleared_bytes() + Room()) {
      outcome_.wait_for = heap_.WhatWithdrawnAwait();
      if (size_ <= pages_.headroom()) outcome_.shortage = Shortage::kCard;  // if the wait gives up
      return true;
    }
    heap_.ReleaseCleared();
    card_bytes_.reset();
    if (TakeNewPages()) return true;
  }
  if (outcome_.shortage == Shortage::kCap && Room() < pages_.headroom() &&
      size_ <= idle_bytes + pages_.headroom()) {
    outcome_.shortage = Shortage::kCard;
  }
  return false;
}

bool Search::TakeHole(WaitFor wait_for) {
  const Spot spot = heap_.FindOpen({&lane_, wait_for}, size_);
  if (spot.hole == nullptr) return false;
  if (wait_for == WaitFor::kNobody || FollowWorkOn({spot}))
    outcome_.allocation = heap_.Take(lane_, spot);
  return true;
}

bool Search::Stitch(WaitFor wait_for, bool may_grow) {
  if (pages_.aliases() == nullptr) return false;
  Patchwork pieces = ChoosePieces(heap_.FindOpenPages({&lane_, wait_for}), size_, pages_);
  if (pieces.missing_bytes > 0) {
    if (!may_grow || pieces.missing_bytes > Room()) return false;
    // At its cap, a growing device fills up as a fixed one has, so that its steps repeat too.
    if (!AddPages(Room() == pages_.headroom() ? std::min(Room(), size_) : pieces.missing_bytes))
      return false;
    return TakeHole(wait_for) || Stitch(wait_for, true);
  }
  if (pieces.spots.size() == 1) return TakeHole(wait_for);

  Aliases::Runs runs;
  for (const Spot& spot : pieces.spots) runs.push_back(pages_.PagesUnder(spot.range));
  Aliases::Alias* alias = FindOrMapAlias(runs);
  if (alias == nullptr) return false;
  if (!FollowWorkOn(pieces.spots)) return true;

  const CUdeviceptr address =
      alias->addresses.begin + (pieces.spots[0].range.begin - runs[0].begin);
  heap_.chunks_.Reserve(pieces.spots.size());
  // From the top down, so that each spot's hole stays what it was.
  std::ranges::sort(pieces.spots, std::greater{}, &Spot::range);
  Chunk* chunk = nullptr;
  for (const Spot& spot : pieces.spots) {
    Chunk* piece = heap_.chunks_.Take(spot.hole, spot.range);
    piece->next = std::exchange(chunk, piece);
  }
  heap_.stitched_.emplace(chunk, Heap::Stitched{alias, address, size_});
  alias->live = true;
  heap_.CountAsLive(lane_, chunk, size_);
  outcome_.allocation = {chunk, address};
  return true;
}

// False if the host has to wait instead: a capturing stream cannot wait for work outside its graph.
bool Search::FollowWorkOn(const std::vector<Spot>& spots) {
  Tickets work;
  for (const Spot& spot : spots) AddTickets(work, order_.WorkOn(spot.range));
  std::erase_if(work, [&](const Ticket& ticket) { return ticket.lane.get() == &lane_; });
  if constexpr (kCheckInvariants) Invariant(AllSealed(work), "only a sealed epoch is waited for");
  if (capturing_ && !work.empty()) {
    outcome_.wait_for.work = std::move(work);
    return false;
  }
  for (const Ticket& ticket : work) ticket.lane->Precede(*request_.stream, ticket.epoch);
  return true;
}

Aliases::Alias* Search::FindOrMapAlias(const Aliases::Runs& runs) {
  Aliases& aliases = *pages_.aliases();
  if (Aliases::Alias* known = aliases.Find(runs)) return known;
  if (aliases.mappings() > kMostAliasMappings || heap_.condemned_aliases_await_) {
    // A few at a time, so that no one allocation pays for them all.
    UnmapOldAliases(kMostAliasMappings * 3 / 4, 2 * (size_ / pages_.granularity() + 2));
  }
  for (bool made_room = false;; made_room = true) {
    try {
      return &aliases.Map(runs);
    } catch (const CardFull& full) {
      if (made_room) {
        NoteRefusal(full);
        if (heap_.condemned_aliases_await_) outcome_.wait_for = *heap_.condemned_aliases_await_;
        return nullptr;
      }
    }
    UnmapOldAliases(0, SIZE_MAX);
    if (!heap_.condemned_aliases_await_) UnmapOldAliases(0, SIZE_MAX);  // that was an earlier batch
  }
}

void Search::UnmapOldAliases(std::size_t keep, std::size_t most) {
  Aliases& aliases = *pages_.aliases();
  std::optional<Clearance>& awaited = heap_.condemned_aliases_await_;
  if (!awaited) {
    Clearance clearance;
    std::optional<Clearance> for_lent;
    for (const Range run : aliases.Condemn(keep)) clearance.Add(heap_.ClearanceFor(run, for_lent));
    awaited = std::move(clearance);
  }
  awaited->Poll();
  if (awaited->HasPassed() && aliases.UnmapCondemned(most)) awaited.reset();
}

bool Search::AddPages(std::size_t needed) {
  if (needed > Room()) return false;
  const std::size_t reserved_before = pages_.reserved();
  const auto undo = [&] {
    while (pages_.growing() && pages_.ReleaseSpare(reserved_before)) continue;
  };
  try {
    pages_.CreateSpares(needed, Room());
    heap_.AdoptSpares();
  } catch (const CardFull& full) {
    undo();
    NoteRefusal(full);
    return false;
  } catch (...) {
    CleanUp(undo);
    throw;
  }
  card_bytes_.reset();
  return true;
}

// The driver may refuse memory that it reports as free, so go by what it really gave.
void Search::NoteRefusal(const CardFull& full) {
  card_bytes_ = std::min(Room(), full.granted_bytes);
  const bool addresses = dynamic_cast<const AddressesRefused*>(&full) != nullptr;
  outcome_.shortage = addresses ? Shortage::kAddresses : Shortage::kCard;
}

// The new pages that both the cap and the card allow.
std::size_t Search::Room() {
  if (pages_.headroom() == 0) return 0;
  if (!card_bytes_) card_bytes_ = pages_.ReadCardBytes();
  return RoundDown(std::min(pages_.headroom(), *card_bytes_), pages_.granularity());
}

}  // namespace gpustream
