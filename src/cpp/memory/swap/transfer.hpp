// One switch: pages go out and come in at once, each as soon as another has made room for it.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "memory/swap/swappable.hpp"

namespace gpustream {

// Whatever ends it early, no data is lost: a page that has not left stays, and a model that has not
// arrived whole gives its memory back.
class Transfer {
 public:
  // It has the two streams to itself.
  Transfer(GpuStream& download, GpuStream& upload, SwapSpace& space) noexcept
      : space_(space), out_{download}, in_{upload} {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer();

  // These only take note, so the Swapper's mutex may be held. A device that is sent was claimed.
  void Send(std::shared_ptr<Swappable> device, std::size_t nbytes);
  void Bring(std::shared_ptr<Swappable> device);

  // When the card is full with nothing left to go out, it calls `send_more`. It returns false if
  // that does, and throws OutOfMemoryError if the host has no room.
  bool Run(const std::function<bool()>& send_more);

 private:
  struct Move {
    Swappable* device;
    Range page;
    std::vector<Swappable::Saved> copies = {};
    std::unique_ptr<GpuEvent> end = nullptr;
  };

  struct Direction {
    GpuStream& stream;
    std::deque<Move> waiting = {};
    std::deque<Move> running = {};

    bool IsEmpty() const noexcept { return waiting.empty() && running.empty(); }
    bool MayStartNext() const noexcept;
    bool IsFirstDone() const { return !running.empty() && running.front().end->IsDone(); }
  };

  void PlanDepartures();
  void StartNext(Direction& direction);

  SwapSpace& space_;
  Direction out_;
  Direction in_;
  std::vector<std::shared_ptr<Swappable>> devices_;
  std::vector<std::pair<Swappable*, std::size_t>> unplanned_;
  Swappable* arriving_ = nullptr;
};

}  // namespace gpustream
