// Waiting for events from an event loop. One thread polls for the whole process, and a loop sleeps
// on a file descriptor. The driver's host functions will not do: they never run after a fault, and
// they stall their stream.
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "stream/event.hpp"

namespace gpustream {

// One loop's waits. Every method may be called from any thread, and none blocks.
class EventWaits : public std::enable_shared_from_this<EventWaits> {
 public:
  using Key = std::uint64_t;
  struct Ended {
    Key key;
    std::exception_ptr failure;  // null if the event is done
  };

  EventWaits();
  EventWaits(const EventWaits&) = delete;
  EventWaits& operator=(const EventWaits&) = delete;
  ~EventWaits();

  // It is readable while TakeEnded has something.
  int descriptor() const noexcept { return descriptor_; }

  Key Add(std::shared_ptr<GpuEvent> event);
  // Forgets a wait, ended or not, and returns its event for the caller to drop.
  std::shared_ptr<GpuEvent> Remove(Key key);
  std::vector<Ended> TakeEnded();

  // For the polling thread. Returns whether the wait goes on.
  bool Poll(Key key);

 private:
  const int descriptor_;
  std::mutex mutex_;  // never held during a driver call
  Key next_key_ = 0;
  std::map<Key, std::shared_ptr<GpuEvent>> events_;
  std::vector<Ended> ended_;
};

}  // namespace gpustream
