// Urgency between the processes on one GPU.
//
// It is shown by read locks on bytes of the ledger's folder, which need no room on the disk and go
// when their process dies. The byte for a rank is
//
//   card << 39 | period << 4 | rank
//
// where the period counts half seconds of the wall clock. A reader looks at the present period and
// the one before, and a thread moves the lock along, so a stopped process is ignored within a
// second. Period 0 says only that a member of that rank exists. Other releases rely on this layout.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "stream/event.hpp"
#include "stream/unshared_file.hpp"

namespace gpustream {

// One process's side of it. Every method may be called from any thread, and none blocks.
class UrgencyBoard {
 public:
  using Ends = std::vector<std::shared_ptr<GpuEvent>>;
  static constexpr int kRanks = 16;  // lower is more urgent

  // `card` is 24 bits that all processes derive from the GPU's UUID. It shows and sees nothing
  // until it has a folder.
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

  explicit UrgencyBoard(std::uint32_t card) noexcept : card_(card) {}

  // With the mutex held.
  void Show();
  void SetLocks(short type, std::uint64_t period, unsigned ranks) const;
  bool IsLockedAbove(std::uint64_t period, int rank) const;

  void Watch();

  std::uint64_t card_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<UnsharedFile> folder_;
  std::deque<Member> members_;
  unsigned shown_ranks_ = 0;  // a bit each
  std::uint64_t shown_period_ = 0;
  bool polling_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace gpustream
