// Decides whose memory leaves a GPU, and who is served next. README.md explains it.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "memory/swap/transfer.hpp"

namespace gpustream {

class Swapper {
 public:
  // Room on the card that a thread waits for.
  struct Request {
    const Heap& heap;   // that needs it
    Swappable* device;  // of that heap, or null for a fixed one
    int rank;
    std::size_t spare_bytes = 0;  // that the card must have free, beyond the pages of a wake
    bool wakes = false;           // and so ends with a hold on the device
    // The devices whose blocks cannot end while it waits. Those of its thread are added.
    std::vector<const Swappable*> blocked = {};
    bool waits_for_blocks = true;
    // Ends the wait of an allocation whose own device has freed something.
    std::function<bool()> is_worth_retrying = nullptr;
    // How long soft holds count against it. They never do in a thread that has one.
    std::chrono::nanoseconds spares_coroutines_for{0};

    Deadline since = std::chrono::steady_clock::now();
    std::thread::id thread = std::this_thread::get_id();
    std::vector<const Swappable*> wanted = {};  // which admit no new block that can wait

    bool IsInBlock() const noexcept { return !blocked.empty(); }
    // Whether it is for a block of that device, and needs no more copying.
    bool BeginsOn(const Swappable& other) const noexcept {
      return wakes && device == &other && !other.is_asleep;
    }
    bool SparesCoroutines() const {
      return std::chrono::steady_clock::now() - since < spares_coroutines_for;
    }
  };

  // `patience` is how long a request waits for other devices.
  Swapper(std::shared_ptr<Context> gpu, std::shared_ptr<SwapSpace> space,
          std::chrono::nanoseconds patience) noexcept
      : gpu_(std::move(gpu)), space_(std::move(space)), patience_(patience) {}

  void Add(std::shared_ptr<Swappable> device);
  void Remove(const Swappable& device);
  // Call it before a device's first swappable allocation.
  void Prepare();

  // False if a block of the device can begin without asking Serve. It never waits.
  bool MayCrowd(Swappable& device);
  // Call it before taking `nbytes` from the card, which may just have been freed for a waiter.
  void LeaveRoomToWaiters(int rank, std::size_t nbytes);
  // Returns nothing once it is served, or else a sentence that says why not.
  std::optional<std::string> Serve(Request& request);
  // Sends all of a device's swappable memory to the host.
  void Sleep(const std::shared_ptr<Swappable>& device);
  // What swapping out the other devices would free.
  std::size_t CountMovableBytes(const Swappable* except);

  bool is_used() const noexcept { return is_used_; }
  bool has_waiters() const noexcept { return has_waiters_; }
  // How long to hold back for others' sake. Not for good, as their blocks may be waiting for ours.
  std::chrono::nanoseconds courtesy() const noexcept { return patience_ / 2; }
  // The same where that is common, as in a thread pool.
  std::chrono::nanoseconds brief_courtesy() const noexcept {
    return std::min<std::chrono::nanoseconds>(std::chrono::seconds(1), courtesy());
  }
  SwapSpace& space() const noexcept { return *space_; }

 private:
  class Place;
  class Turn;

  // Call these under the mutex.
  static std::size_t CountNeededBytes(const Request& request);
  std::size_t CountLackingBytes(const Request& request) const;
  // Whether it could be served if every block ended, except those that `waiters` keep open.
  bool MayFit(const Request& request, const std::vector<Request*>& waiters) const;
  // The first in the queue whose room is not kept by other waiters. Null in a deadlock.
  const Request* FindNext() const;
  bool MayOvertake(const Request& request, const Request* next) const;
  std::optional<std::string> ExplainIfHopeless(Request& request) const;
  std::vector<std::shared_ptr<Swappable>> InOrderOfLeaving(const Request& request) const;
  // Whether a new block would leave the open ones, and itself, too little room for temporaries.
  // They would then wait for each other, and one would fail.
  bool WouldCrowd(const Request& request) const;
  // Has idle devices sent out for what the request lacks. False if they are not enough.
  bool MakeRoom(Request& request, Transfer& transfer);
  void Want(Request& request, std::vector<const Swappable*> devices);
  std::string ExplainTimeout(const Request& request) const;

  // Returns whether the request is served. It unlocks meanwhile.
  bool TakeTurn(Request& request, std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Context> gpu_;
  const std::shared_ptr<SwapSpace> space_;
  const std::chrono::nanoseconds patience_;
  std::atomic<bool> is_used_ = false;
  std::atomic<bool> has_waiters_ = false;

  std::mutex mutex_;       // never held during a wait or a copy
  SpinLock devices_lock_;  // either lock will do to read the list, and a change takes both
  std::vector<std::shared_ptr<Swappable>> devices_;
  std::vector<Request*> queue_;  // the most urgent first, and then the oldest
  std::vector<Request*> sleepers_;
  bool is_transferring_ = false;
  std::shared_ptr<GpuStream> download_;
  std::shared_ptr<GpuStream> upload_;
};

}  // namespace gpustream
