#include "stream/pacer.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "stream/wait.hpp"

namespace gpustream {
namespace {

using std::chrono::nanoseconds;

// A sleep that began this close to the deadline could end after it.
constexpr std::chrono::milliseconds kLastSleepMargin{2};
nanoseconds Now() { return std::chrono::steady_clock::now().time_since_epoch(); }

// Drops those that are, so that the next poll does not ask about them again.
bool AreDone(Pacer::Ends& ends) {
  while (!ends.empty() && ends.back()->IsDone()) ends.pop_back();
  return ends.empty();
}

}  // namespace

std::shared_ptr<Pacer> PacerGroup::Add(const std::shared_ptr<StreamSet>& streams, int priority) {
  auto pacer = std::make_shared<Pacer>(shared_from_this(), streams, priority);
  const std::lock_guard lock(mutex_);
  std::erase_if(members_, [](const auto& member) { return member.expired(); });
  members_.push_back(pacer);
  return pacer;
}

bool PacerGroup::HasWorkMoreUrgentThan(int priority) {
  std::vector<std::shared_ptr<Pacer>> members;
  {
    const std::lock_guard lock(mutex_);
    members.reserve(members_.size());
    for (const auto& member : members_) members.push_back(member.lock());
  }
  return std::ranges::any_of(members, [&](const auto& member) {
    return member && member->priority() < priority && member->HasUrgentWork();
  });
}

Pacer::Turn::Turn(Pacer& pacer, TimeShare& share, std::size_t depth, PauseLimits limits)
    : pacer_(pacer), pause_(share, limits), unfinished_(pacer.EndStep(depth)) {}

bool Pacer::Turn::HasCome(nanoseconds now) {
  return pause_.IsOver(
      now, [&] { return AreDone(unfinished_.for_room); }, [&] { return pacer_.MustGiveWay(); },
      [&] { return AreDone(unfinished_.all); });
}

Pacer::Pacer(std::shared_ptr<PacerGroup> group, std::weak_ptr<StreamSet> streams,
             int priority) noexcept
    : group_(std::move(group)), streams_(std::move(streams)), priority_(priority) {}

void Pacer::Join(std::shared_ptr<UrgencyBoard> board, int rank) {
  member_ = board->Enrol(rank);
  rank_ = rank;
  board_ = std::move(board);
}

bool Pacer::MustGiveWay() {
  return group_->HasWorkMoreUrgentThan(priority_) || (board_ && board_->HasUrgentWorkAbove(rank_));
}

nanoseconds Pacer::Pace(std::size_t depth, PauseLimits limits) {
  // Under `gpustream run` the launches would be held too, and each kind of pause would count the
  // other as time in which the job ran. The job would then lose its share.
  static const auto pace_no_launches =
      reinterpret_cast<void (*)()>(dlsym(RTLD_DEFAULT, "gpustream_pace_no_launches"));
  if (pace_no_launches != nullptr) pace_no_launches();
  Turn turn(*this, share_, depth, limits);
  const nanoseconds start = Now();
  nanoseconds now = start;
  for (Backoff backoff; !turn.HasCome(now); now = Now()) {
    if (turn.deadline().value_or(nanoseconds::max()) - now < kLastSleepMargin) {
      std::this_thread::yield();
    } else {
      backoff.Pause();
    }
  }
  waited_ns_ += (now - start).count();
  return now - start;
}

void Pacer::NoteResumed() { share_.Skip(Now()); }

Pacer::StepEnds Pacer::EndStep(std::size_t depth) {
  const std::shared_ptr<StreamSet> streams = streams_.lock();
  if (!streams) throw ClosedError("the Runtime is closed");
  Ends ends = streams->RecordEnds();
  const std::lock_guard lock(mutex_);
  // A step's ends cover all earlier work, so none at all means that every step has finished.
  if (ends.empty()) {
    steps_.clear();
    return {};
  }
  steps_.push_back(std::move(ends));
  while (steps_.size() > depth) steps_.pop_front();
  return {steps_.size() == depth ? steps_.front() : Ends{}, steps_.back()};
}

void Pacer::BeginUrgent() {
  ++open_sections_;
  if (board_) board_->BeginSection(member_);
}

void Pacer::EndUrgent() {
  // Last, so that there is no moment at which neither the section nor its work shows.
  const auto close = [](std::atomic<long>* sections) { --*sections; };
  const std::unique_ptr<std::atomic<long>, decltype(close)> section(&open_sections_);
  const std::shared_ptr<StreamSet> streams = streams_.lock();
  // Under the lock, or an earlier record could replace a later one.
  const std::lock_guard lock(mutex_);
  const auto tell = [](Pacer* pacer) {
    if (pacer->board_) pacer->board_->EndSection(pacer->member_, pacer->urgent_ends_);
  };
  const std::unique_ptr<Pacer, decltype(tell)> whether_or_not_recording_fails(this);
  if (streams) urgent_ends_ = streams->RecordEnds();
}

bool Pacer::HasUrgentWork() {
  if (open_sections_ > 0) return true;
  std::unique_lock lock(mutex_);
  while (!urgent_ends_.empty()) {
    const std::shared_ptr<GpuEvent> last = urgent_ends_.back();
    lock.unlock();
    if (!last->IsDone()) return true;
    lock.lock();
    if (!urgent_ends_.empty() && urgent_ends_.back() == last) urgent_ends_.pop_back();
  }
  return open_sections_ > 0;
}

}  // namespace gpustream
