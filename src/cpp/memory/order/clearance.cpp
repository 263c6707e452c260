#include "memory/order/clearance.hpp"

#include <algorithm>

#include "memory/peers.hpp"
#include "stream/registry.hpp"

namespace gpustream {

Guard::Guard(Context& gpu) {
  AddStreamsOn(gpu);
  const Driver& driver = gpu.driver();
  for (const CUdevice peer : PeersOf(gpu)) {
    unsigned flags = 0;
    int active = 0;
    driver.DevicePrimaryCtxGetState(peer, &flags, &active);
    if (active != 0) AddStreamsOn(*Context::OfGpu(driver, OrdinalOf(driver, peer)));
  }
  MarkStreams();
}

void Guard::AddStreamsOn(Context& gpu) {
  unmarked_.emplace_back(default_streams_.emplace_back(GpuStream::FromHandle(gpu, nullptr)));
  for (const auto& stream : StreamRegistry::Get().StreamsOnGpu(gpu)) unmarked_.emplace_back(stream);
}

void Guard::MarkStreams() {
  for (std::size_t i = unmarked_.size(); i-- > 0;) {
    if (const std::shared_ptr<GpuStream> stream = unmarked_[i].lock()) {
      if (stream->IsCapturing()) continue;
      if (!stream->IsIdle()) {
        auto end = std::make_unique<GpuEvent>(stream->context());
        stream->Record(*end);
        ends_.push_back(std::move(end));
      }
    }
    unmarked_.erase(unmarked_.begin() + static_cast<std::ptrdiff_t>(i));
  }
}

void Guard::Poll() {
  MarkStreams();
  for (auto end = ends_.begin(); end != ends_.end();) {
    end = (*end)->IsDone() ? ends_.erase(end) : std::next(end);
  }
}

void Clearance::Add(const Clearance& more) {
  AddTickets(work, more.work);
  for (const auto& guard : more.guards) {
    if (!guard->HasPassed() && std::ranges::count(guards, guard) == 0) guards.push_back(guard);
  }
}

void Clearance::Poll() const {
  for (const Ticket& ticket : work) {
    if (!ticket.IsSealed()) ticket.lane->SealWithEvent();
    ticket.lane->Poll();
  }
  for (const auto& guard : guards) guard->Poll();
}

bool Clearance::HasPassed() const noexcept {
  return AllPassed(work) && std::ranges::all_of(guards, &Guard::HasPassed);
}

}  // namespace gpustream
