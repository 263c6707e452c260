// Pacing: a batch job keeps few steps queued, and gives way while urgent work is about.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "sharing/time_share.hpp"
#include "stream/stream_set.hpp"
#include "stream/urgency_board.hpp"

namespace gpustream {

class Pacer;

// The pacers of one GPU. It keeps none of them alive.
class PacerGroup : public std::enable_shared_from_this<PacerGroup> {
 public:
  std::shared_ptr<Pacer> Add(const std::shared_ptr<StreamSet>& streams, int priority);
  bool HasWorkMoreUrgentThan(int priority);

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Pacer>> members_;
};

// One device's part in pacing. Every method may be called from any thread.
class Pacer {
 public:
  using Ends = std::vector<std::shared_ptr<GpuEvent>>;

  struct StepEnds {
    Ends for_room;  // what must finish before the next step
    Ends all;
  };

  // A Pause of this pacer's device.
  class Turn {
   public:
    // The work that is queued now ends a step.
    Turn(Pacer& pacer, TimeShare& share, std::size_t depth, PauseLimits limits);

    // Whether the next step may be queued. Never blocks.
    bool HasCome(std::chrono::nanoseconds now);
    auto deadline() const noexcept { return pause_.deadline(); }

   private:
    Pacer& pacer_;
    Pause pause_;
    StepEnds unfinished_;
  };

  Pacer(std::shared_ptr<PacerGroup> group, std::weak_ptr<StreamSet> streams, int priority) noexcept;

  int priority() const noexcept { return priority_; }

  // Takes part in pacing between processes too. Only before the pacer is first used.
  void Join(std::shared_ptr<UrgencyBoard> board, int rank);

  // Blocks the host until one more step leaves at most `depth` queued, and then, within `limits`,
  // while a more urgent pacer has urgent work. Returns the time waited.
  std::chrono::nanoseconds Pace(std::size_t depth, PauseLimits limits);
  // For a caller that could not go on as soon as Pace returned: that was no time to run in.
  void NoteResumed();

  // All that Pace has returned.
  std::chrono::nanoseconds waited() const noexcept { return std::chrono::nanoseconds(waited_ns_); }

  // Sections nest and overlap. The work queued by the end of one stays urgent until it finishes.
  void BeginUrgent();
  void EndUrgent();
  bool HasUrgentWork();

 private:
  StepEnds EndStep(std::size_t depth);
  bool MustGiveWay();

  std::shared_ptr<PacerGroup> group_;
  std::weak_ptr<StreamSet> streams_;
  int priority_;
  std::shared_ptr<UrgencyBoard> board_;
  int rank_ = 0;
  std::size_t member_ = 0;
  std::atomic<long> open_sections_ = 0;
  std::atomic<std::chrono::nanoseconds::rep> waited_ns_ = 0;
  TimeShare share_;
  std::mutex mutex_;
  std::deque<Ends> steps_;  // oldest first
  Ends urgent_ends_;
};

}  // namespace gpustream
