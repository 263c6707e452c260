#include "memory/swap/transfer.hpp"

namespace gpustream {
namespace {

// A few milliseconds of copying. That covers the pauses between polls, and is the most that Ctrl-C
// or another device's own copy has to wait for.
constexpr std::size_t kMostBytesQueued = std::size_t{96} << 20;

}  // namespace

Transfer::~Transfer() {
  for (const Direction* direction : {&out_, &in_}) {
    if (!direction->running.empty()) WaitBeforeRelease([&] { return direction->stream.IsIdle(); });
  }
  for (const std::deque<Move>* moves : {&out_.running, &out_.waiting}) {
    for (const Move& move : *moves) move.device->CancelDeparture(move.page);
  }
  if (arriving_ != nullptr) {
    for (const Range page : arriving_->AbsentPages()) CleanUp([&] { arriving_->Vacate(page); });
  }
  for (const auto& device : devices_) device->EndTransit();
}

void Transfer::Send(std::shared_ptr<Swappable> device, std::size_t nbytes) {
  unplanned_.emplace_back(device.get(), nbytes);
  devices_.emplace_back(std::move(device))->BeginTransit();
}

void Transfer::Bring(std::shared_ptr<Swappable> device) {
  arriving_ = devices_.emplace_back(std::move(device)).get();
  arriving_->BeginTransit();
  for (const Range page : arriving_->AbsentPages()) in_.waiting.push_back({arriving_, page});
}

bool Transfer::Run(const std::function<bool()>& send_more) {
  bool card_is_full = false;
  for (Backoff backoff;; backoff.Pause()) {
    PlanDepartures();
    for (; out_.IsFirstDone(); out_.running.pop_front()) {
      out_.running.front().device->Vacate(out_.running.front().page);
      card_is_full = false;
    }
    while (in_.IsFirstDone()) in_.running.pop_front();
    while (out_.MayStartNext()) StartNext(out_);
    while (in_.MayStartNext() && !card_is_full) {
      card_is_full = !arriving_->TryRefill(in_.waiting.front().page);
      if (!card_is_full) StartNext(in_);
    }
    if (out_.IsEmpty() && in_.IsEmpty()) break;
    if (card_is_full && out_.IsEmpty()) {
      if (!send_more()) return false;
      card_is_full = false;
    }
  }
  if (arriving_ != nullptr) std::exchange(arriving_, nullptr)->Arrive();
  return true;
}

void Transfer::PlanDepartures() {
  for (const auto& [device, nbytes] : std::exchange(unplanned_, {})) {
    for (const Range page : device->PlanDeparture(nbytes, space_)) {
      out_.waiting.push_back({device, page});
    }
  }
}

bool Transfer::Direction::MayStartNext() const noexcept {
  std::size_t queued_bytes = 0;
  for (const Move& move : running) queued_bytes += move.page.size();
  return !waiting.empty() && queued_bytes < kMostBytesQueued;
}

void Transfer::StartNext(Direction& direction) {
  Move& move = direction.running.emplace_back(std::move(direction.waiting.front()));
  direction.waiting.pop_front();
  move.copies = move.device->SavedOn(move.page);
  GpuStream& stream = direction.stream;
  for (const auto& [range, data] : move.copies) {
    if (&direction == &out_) {
      stream.Download(data.get(), range.begin, range.size());
    } else {
      stream.Upload(range.begin, data.get(), range.size());
    }
  }
  move.end = std::make_unique<GpuEvent>(stream.context());
  stream.Record(*move.end);
}

}  // namespace gpustream
