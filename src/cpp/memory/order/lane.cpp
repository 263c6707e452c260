#include "memory/order/lane.hpp"

#include <algorithm>

namespace gpustream {

void Lane::Attach(const std::shared_ptr<GpuStream>& stream) {
  if (attached()) return;
  allocates_ = true;
  Poll();
  Precede(*stream, sealed_);
  if (!CanHold(*stream)) return;
  Hold(stream);
  attached_ = held_->stream().get();
}

void Lane::Detach() {
  SealWithEvent();
  if (!IsSealed(stamped_)) return;
  attached_ = nullptr;
  held_.reset();
}

std::uint64_t Lane::StampNow(GpuStream& stream) {
  const ContextScope scope(*stream.context());
  if (stream.IsCapturing()) return 0;
  Poll();
  if (!attached()) Precede(stream, sealed_);
  const std::uint64_t epoch = sealed_ + 1;
  if (stream.IsIdle()) {
    fences_.clear();
    passed_ = epoch;
  } else {
    auto event = std::make_unique<GpuEvent>(stream.context());
    stream.Record(*event);
    fences_.push_back({epoch, std::move(event)});
  }
  return stamped_ = sealed_ = epoch;
}

void Lane::SealWithEvent() {
  if (!IsSealed(stamped_)) StampNow(*held_->stream());
}

void Lane::Poll() {
  while (!fences_.empty() && fences_.front().event->IsDone()) {
    passed_ = fences_.front().epoch;
    fences_.pop_front();
  }
}

void Lane::Precede(GpuStream& stream, std::uint64_t epoch) const {
  if (HasPassed(epoch)) return;
  const auto fence = std::find_if(fences_.rbegin(), fences_.rend(),
                                  [&](const Fence& fence) { return fence.epoch == epoch; });
  stream.Wait(*fence->event);
}

void AddTicket(Tickets& tickets, Lane& lane, std::uint64_t epoch) {
  if (lane.HasPassed(epoch)) return;
  for (Ticket& ticket : tickets) {
    if (ticket.lane.get() != &lane) continue;
    ticket.epoch = std::max(ticket.epoch, epoch);
    return;
  }
  std::erase_if(tickets, [](const Ticket& ticket) { return ticket.HasPassed(); });
  tickets.push_back({lane.shared_from_this(), epoch});
}

void AddTickets(Tickets& tickets, const Tickets& more) {
  for (const Ticket& ticket : more) AddTicket(tickets, *ticket.lane, ticket.epoch);
}

bool AllSealed(const Tickets& tickets) noexcept {
  return std::ranges::all_of(tickets, &Ticket::IsSealed);
}

bool AllPassed(const Tickets& tickets) noexcept {
  return std::ranges::all_of(tickets, &Ticket::HasPassed);
}

}  // namespace gpustream
