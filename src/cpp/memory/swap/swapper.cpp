#include "memory/swap/swapper.hpp"

#include <algorithm>
#include <cstdio>
#include <functional>
#include <span>

#include "memory/census.hpp"
#include "stream/profiler.hpp"

namespace gpustream {
namespace {

// The idle pages of a device that was used this recently are those of its next request. They are
// taken only if swapping is not enough, or that request would have to wait for the switch.
constexpr std::chrono::seconds kInServiceFor{1};
// Taking a busy device's idle pages slows it down, so a waiter does not do that at every look.
constexpr std::chrono::milliseconds kReclaimPeriod{50};

Deadline SteadyNow() { return std::chrono::steady_clock::now(); }

bool Lists(const std::vector<const Swappable*>& devices, const Swappable& device) {
  return std::ranges::count(devices, &device) > 0;
}

// Whether the device cannot become free for `request` while the `waiters` wait. One of those may be
// the event loop that has to resume its coroutines.
bool IsBlocked(Swappable& device, const Swapper::Request& request,
               const std::vector<Swapper::Request*>& waiters) {
  return std::ranges::any_of(waiters, [&](const Swapper::Request* each) {
    return Lists(each->blocked, device) ||
           (each != &request && !device.is_asleep && device.Has({each->thread, true}));
  });
}

std::string SecondsText(std::chrono::duration<double> time) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g s", time.count());
  return text.data();
}

}  // namespace

// A request's place in one of the Swapper's lists. It notes what the request's thread holds.
class Swapper::Place {
 public:
  Place(Swapper& swapper, std::vector<Request*>& list, Request& request)
      : swapper_(swapper), list_(list), request_(request) {
    const auto order = [](const Request* each) { return std::pair(each->rank, each->since); };
    const std::lock_guard lock(swapper.mutex_);
    for (const auto& device : swapper.devices_) {
      if (device->Has(Holder())) request.blocked.push_back(device.get());
      if (device->Has({.is_soft = true})) request.spares_coroutines_for = {};
    }
    list.insert(std::ranges::upper_bound(list, order(&request), {}, order), &request);
  }
  Place(const Place&) = delete;
  Place& operator=(const Place&) = delete;
  ~Place() {
    if (InForkedChild()) return;
    const std::lock_guard lock(swapper_.mutex_);
    std::erase(list_, &request_);
    swapper_.Want(request_, {});
  }

 private:
  Swapper& swapper_;
  std::vector<Request*>& list_;
  Request& request_;
};

// The right to run the GPU's one transfer. It is made and ends with the mutex held.
class Swapper::Turn {
 public:
  Turn(Swapper& swapper, std::unique_lock<std::mutex>& lock)
      : transfer(std::in_place, *swapper.download_, *swapper.upload_, *swapper.space_),
        swapper_(swapper),
        lock_(lock) {
    swapper.is_transferring_ = true;
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    if (lock_) lock_.unlock();
    transfer.reset();  // which may wait for its copies
    lock_.lock();
    swapper_.is_transferring_ = false;
  }

  std::optional<Transfer> transfer;

 private:
  Swapper& swapper_;
  std::unique_lock<std::mutex>& lock_;
};

void Swapper::Add(std::shared_ptr<Swappable> device) {
  const std::lock_guard lock(mutex_);
  const std::lock_guard list_lock(devices_lock_);
  devices_.push_back(std::move(device));
}

void Swapper::Remove(const Swappable& device) {
  const std::lock_guard lock(mutex_);
  const std::lock_guard list_lock(devices_lock_);
  std::erase_if(devices_, [&](const auto& each) { return each.get() == &device; });
}

void Swapper::Prepare() {
  const std::lock_guard lock(mutex_);
  for (auto* stream : {&download_, &upload_}) {
    if (*stream) continue;
    *stream = GpuStream::Create(gpu_, 0);
    NameForProfilers((*stream)->handle(), stream == &upload_ ? "swap in" : "swap out");
  }
  is_used_ = true;
}

bool Swapper::MayCrowd(Swappable& device) {
  if (!device.is_used || device.IsHeld(false)) return false;
  std::size_t bytes_to_come = device.CountTemporariesToCome();
  bool has_company = false;
  const std::lock_guard lock(devices_lock_);
  for (const auto& other : devices_) {
    if (other.get() == &device || !other->is_used || other->is_asleep) continue;
    if (!other->is_awaited && !other->IsHeld(false)) continue;
    has_company = true;
    bytes_to_come += other->CountTemporariesToCome();
  }
  return has_company && bytes_to_come > 0;
}

void Swapper::LeaveRoomToWaiters(int rank, std::size_t nbytes) {
  const Deadline enough = SteadyNow() + courtesy();
  WaitUntil([&] {
    const std::lock_guard lock(mutex_);
    const Request* next = FindNext();
    if (next == nullptr || SteadyNow() >= enough) return true;
    const bool is_starving = next->rank == rank && SteadyNow() - next->since >= brief_courtesy();
    if (next->rank >= rank && !is_starving) return true;
    if (CountNeededBytes(*next) + nbytes <= gpu_->ReadFreeBytes()) return true;
    // If its room has yet to be made, it may be waiting for the caller's block.
    return !is_transferring_ && (CountLackingBytes(*next) > 0 || WouldCrowd(*next));
  });
}

std::optional<std::string> Swapper::Serve(Request& request) {
  // What was freed need not come back.
  if (request.wakes && request.device->is_asleep) Census::Reclaim(request.device->heap());
  const Place place(*this, queue_, request);
  Deadline reclaim_at = Deadline::min();
  for (Backoff backoff;; backoff.Pause()) {
    RefuseInForkedChild();
    std::unique_lock lock(mutex_);
    const bool may_begin = request.wakes && !request.device->is_asleep && !WouldCrowd(request);
    if (may_begin && request.device->TryHold(Holder(), false)) return std::nullopt;
    if (request.is_worth_retrying && request.is_worth_retrying()) return std::nullopt;
    if (!is_transferring_) {
      const Request* next = FindNext();
      const bool is_next = next == &request;
      if (!is_next) Want(request, {});
      try {
        if ((is_next || MayOvertake(request, next)) && TakeTurn(request, lock)) {
          if (request.wakes) continue;
          return std::nullopt;
        }
      } catch (const OutOfMemoryError& no_room_on_host) {
        return std::string(no_room_on_host.what()) + ".";
      }
      if (SteadyNow() >= reclaim_at &&
          (is_next ? !WouldCrowd(request) : !MayFit(request, queue_))) {
        reclaim_at = SteadyNow() + kReclaimPeriod;
        Census::Get().ReclaimFor(request.heap);
        if (auto why = ExplainIfHopeless(request)) return why;
        if (is_next || CountLackingBytes(request) == 0) continue;
      }
    }
    if (SteadyNow() - request.since >= patience_) return ExplainTimeout(request);
  }
}

bool Swapper::MayOvertake(const Request& request, const Request* next) const {
  // The next may be waiting for a coroutine whose task is queued behind this thread's in a pool.
  const bool may_be_awaited = next != nullptr && next->SparesCoroutines() &&
                              !request.SparesCoroutines() &&
                              SteadyNow() - request.since >= brief_courtesy();
  return may_be_awaited || !request.waits_for_blocks;
}

bool Swapper::TakeTurn(Request& request, std::unique_lock<std::mutex>& lock) {
  Turn turn(*this, lock);
  Transfer& transfer = *turn.transfer;
  if (!MakeRoom(request, transfer)) return false;
  if (request.wakes && request.device->is_asleep)
    transfer.Bring(request.device->shared_from_this());
  lock.unlock();
  // Somebody else took the room, or the driver refuses memory that it reports as free.
  const auto send_more = [&] {
    const std::lock_guard again(mutex_);
    const std::size_t free_bytes = gpu_->ReadFreeBytes();
    const std::size_t away_bytes = request.device->CountAwayBytes();
    request.spare_bytes = std::max(free_bytes + 1, away_bytes) - away_bytes;
    return MakeRoom(request, transfer);
  };
  return transfer.Run(send_more);
}

void Swapper::Sleep(const std::shared_ptr<Swappable>& device) {
  if (device->Has(Holder())) {
    throw ConflictError(device->title + " cannot sleep inside one of its own use() blocks");
  }
  Request request{.heap = device->heap(),
                  .device = device.get(),
                  .rank = device->rank,
                  .spares_coroutines_for = std::chrono::nanoseconds::max()};
  const Place place(*this, sleepers_, request);
  for (Backoff backoff;; backoff.Pause()) {
    RefuseInForkedChild();
    std::unique_lock lock(mutex_);
    if (device->is_closed) throw ClosedError(device->title + " is closed");
    Want(request, {device.get()});
    const auto idle = is_transferring_
                          ? std::nullopt
                          : device->CheckIdle(request.since, request.SparesCoroutines());
    if (idle) device->ReleaseIdlePages();
    if (idle && device->TryClaim(*idle)) {
      Turn turn(*this, lock);
      turn.transfer->Send(device, SIZE_MAX);
      lock.unlock();
      try {
        turn.transfer->Run(nullptr);
      } catch (const OutOfMemoryError& no_room_on_host) {
        throw OutOfMemoryError(device->title + " cannot sleep. " + no_room_on_host.what() + ".");
      }
      return;
    }
    if (!is_transferring_ && SteadyNow() - request.since >= patience_) {
      throw ConflictError(device->title + " cannot sleep: after " + SecondsText(patience_) +
                          " (swap_wait_s) it still has an open use() block or unfinished work");
    }
  }
}

std::size_t Swapper::CountMovableBytes(const Swappable* except) {
  const std::lock_guard lock(mutex_);
  std::size_t bytes = 0;
  for (const auto& device : devices_) {
    if (device.get() != except) bytes += device->CountMovableBytes();
  }
  return bytes;
}

std::size_t Swapper::CountNeededBytes(const Request& request) {
  return request.spare_bytes + (request.wakes ? request.device->CountAwayBytes() : 0);
}

std::size_t Swapper::CountLackingBytes(const Request& request) const {
  const std::size_t needed_bytes = CountNeededBytes(request);
  return needed_bytes - std::min(needed_bytes, gpu_->ReadFreeBytes());
}

bool Swapper::MayFit(const Request& request, const std::vector<Request*>& waiters) const {
  std::size_t bytes = 0;
  for (const auto& device : devices_) {
    if (device.get() == request.device || IsBlocked(*device, request, waiters)) continue;
    const bool is_held = device->IsHeld(request.SparesCoroutines());
    if (is_held && !request.waits_for_blocks) continue;
    // A block may free all else that its device has. But an allocation waits only for models.
    if (request.wakes || device->is_used) bytes += device->CountOtherBytes(is_held);
    bytes += device->CountMovableBytes();
  }
  return bytes >= CountLackingBytes(request);
}

const Swapper::Request* Swapper::FindNext() const {
  const bool a_block_waits = std::ranges::any_of(queue_, &Request::IsInBlock);
  const auto next = std::ranges::find_if(queue_, [&](const Request* each) {
    // One that waits for blocks to end must not keep them from their room.
    const bool steps_aside = a_block_waits && !each->IsInBlock() && WouldCrowd(*each);
    return !steps_aside && MayFit(*each, queue_);
  });
  return next == queue_.end() ? nullptr : *next;
}

std::optional<std::string> Swapper::ExplainIfHopeless(Request& request) const {
  if (!MayFit(request, {&request})) {
    std::string why = "Swapping out all that may leave would not make enough room.";
    for (const auto& device : InOrderOfLeaving(request)) {
      if (!device->IsHeld(request.SparesCoroutines()) ||
          (request.waits_for_blocks && !Lists(request.blocked, *device))) {
        continue;
      }
      why += " " + device->title + " is in a use() block that this call cannot wait for.";
    }
    return why;
  }
  const auto last = std::find_if(queue_.rbegin(), queue_.rend(), std::mem_fn(&Request::IsInBlock));
  if (last == queue_.rend() || *last != &request || FindNext() != nullptr) return std::nullopt;
  // A block that still runs may free its temporaries. But it may be waiting for one of the waiters.
  const auto has_running_block = [&](const auto& device) {
    const auto blocks_it = [&](const Request* each) { return Lists(each->blocked, *device); };
    return device->is_used && device->CountHolds() > std::ranges::count_if(queue_, blocks_it);
  };
  if (SteadyNow() - request.since < brief_courtesy() &&
      std::ranges::any_of(devices_, has_running_block)) {
    return std::nullopt;
  }
  return "The room is held by use() blocks that are waiting for room themselves, and this one is "
         "the least urgent of them.";
}

std::string Swapper::ExplainTimeout(const Request& request) const {
  std::string held;
  for (const auto& device : devices_) {
    if (device.get() == request.device || !device->IsHeld()) continue;
    held += (held.empty() ? "" : " and ") + device->title;
  }
  return "It waited " + SecondsText(patience_) + " (swap_wait_s) for " +
         (held.empty() ? "other devices' work and swaps." : "the use() blocks of " + held + ".");
}

std::vector<std::shared_ptr<Swappable>> Swapper::InOrderOfLeaving(const Request& request) const {
  std::multimap<std::tuple<bool, int, Deadline>, std::shared_ptr<Swappable>> by_order;
  for (const auto& device : devices_) {
    if (device.get() == request.device || device->CountMovableBytes() == 0) continue;
    by_order.emplace(std::tuple(device->IsHeld(), -device->rank, device->last_used_at.load()),
                     device);
  }
  std::vector<std::shared_ptr<Swappable>> devices;
  for (const auto& [order, device] : by_order) devices.push_back(device);
  return devices;
}

bool Swapper::WouldCrowd(const Request& request) const {
  if (!request.wakes || SteadyNow() - request.since >= courtesy()) return false;
  if (request.device->IsHeld(false)) return false;  // so its temporaries were allowed for
  const bool even_softly = request.SparesCoroutines() && request.device->is_asleep;
  // The waiters that are in blocks go ahead of one that is not, and so their blocks will end.
  std::vector<Request*> waiters = queue_;
  if (!request.IsInBlock()) std::erase_if(waiters, std::mem_fn(&Request::IsInBlock));
  const std::span earlier(waiters.begin(), std::ranges::find(waiters, &request));

  std::size_t needed_bytes =
      request.device->CountAwayBytes() + request.device->CountTemporariesToCome();
  std::size_t room_bytes = 0;
  bool waiting_helps = false;
  for (const auto& device : devices_) {
    if (device.get() == request.device) continue;
    const auto begins_on_it = [&](const Request* each) { return each->BeginsOn(*device); };
    const bool is_ahead = !request.IsInBlock() && std::ranges::any_of(earlier, begins_on_it);
    if (!is_ahead && !device->IsHeld(even_softly)) {
      room_bytes += device->CountMovableBytes() + device->CountIdleBytes();
    } else if (device->is_used) {
      needed_bytes += device->CountTemporariesToCome();
      // A block that has been open for so long, such as a trainer's, is not about to end.
      const bool may_end = !device->HasHoldFromBefore(SteadyNow() - courtesy()) &&
                           !IsBlocked(*device, request, waiters);
      waiting_helps = waiting_helps || (may_end && device->CountMovableBytes() > 0);
    }
  }
  return waiting_helps && needed_bytes > room_bytes + gpu_->ReadFreeBytes();
}

bool Swapper::MakeRoom(Request& request, Transfer& transfer) {
  const bool would_crowd = WouldCrowd(request);
  if (CountLackingBytes(request) == 0 && !would_crowd) return true;
  for (const auto& device : devices_) {
    const bool in_service =
        device->IsHeld() || SteadyNow() - device->last_used_at.load() < kInServiceFor;
    if (!in_service && device.get() != request.device) device->ReleaseIdlePages();
  }

  struct Choice {
    std::shared_ptr<Swappable> device;
    std::uint64_t checked;
    std::size_t nbytes;
  };
  std::vector<Choice> chosen;
  std::vector<Swappable*> busy;
  std::size_t leaving_bytes = 0;
  const auto count_missing = [&] {
    return std::max(CountLackingBytes(request), leaving_bytes) - leaving_bytes;
  };
  for (const auto& device : InOrderOfLeaving(request)) {
    if (count_missing() == 0 && !would_crowd) break;
    // All who waited for a model get their blocks before it leaves again.
    const auto is_about_to_hold = [&](const Request* each) {
      return each->BeginsOn(*device) && !WouldCrowd(*each);
    };
    const auto idle = std::ranges::any_of(queue_, is_about_to_hold)
                          ? std::nullopt
                          : device->CheckIdle(request.since, request.SparesCoroutines());
    if (!idle) {
      busy.push_back(device.get());
      continue;
    }
    device->ReleaseIdlePages();
    const std::size_t nbytes = std::min(count_missing(), device->CountMovableBytes());
    if (nbytes > 0) chosen.push_back({device, *idle, nbytes});
    leaving_bytes += nbytes;
  }

  // Blocks that keep overlapping would starve the waiter, so new ones give way to it.
  std::vector<const Swappable*> wanted;
  const bool is_enough = count_missing() == 0 && !would_crowd;
  for (Swappable* device : busy) {
    if (is_enough || (count_missing() == 0 && !wanted.empty())) break;
    if (device->rank < request.rank || IsBlocked(*device, request, queue_)) continue;
    wanted.push_back(device);
    leaving_bytes += device->CountMovableBytes();
  }
  Want(request, std::move(wanted));

  return is_enough && std::ranges::all_of(chosen, [&](const Choice& choice) {
           if (!choice.device->TryClaim(choice.checked)) return false;
           transfer.Send(choice.device, choice.nbytes);
           return true;
         });
}

void Swapper::Want(Request& request, std::vector<const Swappable*> devices) {
  request.wanted = std::move(devices);
  has_waiters_ = !queue_.empty();
  for (const auto& device : devices_) {
    const auto wants_it = [&](const Request* each) { return Lists(each->wanted, *device); };
    device->is_wanted =
        std::ranges::any_of(queue_, wants_it) || std::ranges::any_of(sleepers_, wants_it);
    device->is_awaited =
        std::ranges::any_of(queue_, [&](const Request* each) { return each->BeginsOn(*device); });
  }
}

}  // namespace gpustream
