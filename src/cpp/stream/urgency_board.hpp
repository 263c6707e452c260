// The urgent sections of a process's devices on one GPU, shown to other processes.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "sharing/urgency_locks.hpp"
#include "stream/event.hpp"

namespace gpustream {

// One process's side of it. Every method may be called from any thread, and none blocks.
class UrgencyBoard {
 public:
  using Ends = std::vector<std::shared_ptr<GpuEvent>>;

  // `card` is as UrgencyLocks takes it. It shows and sees nothing until it has a folder.
  static std::shared_ptr<UrgencyBoard> Open(std::uint32_t card);
  ~UrgencyBoard() { Close(); }
  void MoveTo(int folder);
  // Waits for its thread. From then on it shows and sees nothing.
  void Close();

  // Returns the number by which the member goes.
  std::size_t Enrol(int rank);
  void BeginSection(std::size_t member);
  // The member stays urgent until `ends`, which cover all its earlier work, are done.
  void EndSection(std::size_t member, Ends ends);

  // Both are about other processes.
  bool HasMemberAbove(int rank);
  bool HasUrgentWorkAbove(int rank);

 private:
  struct Member {
    int rank;
    long sections = 0;
    Ends unfinished = {};
  };

  explicit UrgencyBoard(std::uint32_t card) noexcept : locks_(card) {}

  // With the mutex held.
  void Show();

  void Watch();

  std::mutex mutex_;
  std::condition_variable changed_;
  UrgencyLocks locks_;
  std::deque<Member> members_;
  bool polling_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace gpustream
