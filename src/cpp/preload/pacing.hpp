// Pacing at launches. A high job shows its unfinished work as urgent, and a low one gives way.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "preload/account.hpp"
#include "sharing/time_share.hpp"
#include "sharing/urgency_locks.hpp"

namespace gpustream::preload {

class Pacing {
 public:
  explicit Pacing(Account& account);

  // In the header, so that a job which is not paced pays for one comparison.
  CUresult Launch(const auto& call, CUstream stream) {
    const JobPage::Pacing kind = kind_.load(std::memory_order_relaxed);
    if (kind == JobPage::Pacing::kNone || HasCapture()) return call();
    if (kind == JobPage::Pacing::kGivesWay) GiveWay(stream);
    const CUresult result = call();
    // Afterwards, or a launch that is slow to load its kernel could be taken for finished.
    if (kind == JobPage::Pacing::kUrgent && result == CUDA_SUCCESS) NoteUrgentWork(stream);
    return result;
  }

  // Asking about a stream that is capturing ruins the capture, and any stream may have joined one.
  // So nothing is paced or watched while this process has a capture open.
  CUresult BeginCapture(Call call, CUstream stream);
  CUresult EndCapture(Call call, CUstream stream);
  bool HasCapture() const noexcept { return has_capture_.load(std::memory_order_relaxed); }

  // Call these before the handle is destroyed. Its work then counts as finished.
  void Forget(CUstream stream);
  void Forget(CUcontext context);

  void StopGivingWay() noexcept;
  // The driver shuts down at exit, and must not be called after that.
  void StopWatching();

 private:
  using Clock = std::chrono::steady_clock;

  // A stream of a high job that has had a launch lately.
  struct Watched {
    CUstream stream;
    CUcontext context;
    Card* card;
    bool has_launched = true;
    std::optional<Clock::time_point> finished_at = {};
  };
  // The end of the launches that a low job had made by some moment.
  struct Step {
    CUevent end = nullptr;
    CUcontext context = nullptr;
  };
  struct Board {
    UrgencyLocks locks;
    std::uint64_t ledger_openings = 0;
    Step older = {}, newer = {};
    TimeShare share = {};

    explicit Board(std::uint32_t card) : locks(card) {}
  };

  void NoteCaptureEnded(CUstream stream);
  void NoteUrgentWork(CUstream stream);
  void Watch();
  void GiveWay(CUstream stream);
  void Wait(Card& card, Board& board);

  // With the mutex held.
  Board& BoardOf(Card& card);
  bool HasFinished(const Watched& watched) const;
  void Show();

  Account& account_;
  JobPage* page_;
  std::atomic<JobPage::Pacing> kind_;
  std::atomic<bool> has_capture_ = false;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<bool> knows_a_card_ = false;
  std::mutex mutex_;
  std::condition_variable work_came_;
  std::map<Card*, Board> boards_;
  std::vector<Watched> watched_;
  std::vector<CUstream> capturing_;
  bool has_watcher_ = false;
};

}  // namespace gpustream::preload
