#include "stream/urgency_board.hpp"

#include <fcntl.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "driver/fork.hpp"

namespace gpustream {
namespace {

constexpr std::chrono::milliseconds kRenewal{100};
constexpr std::chrono::microseconds kPollInterval{100};

// Work that failed is over too. Its owner learns of the failure from its own next call.
bool IsOver(const std::shared_ptr<GpuEvent>& end) {
  try {
    return end->IsDone();
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

std::shared_ptr<UrgencyBoard> UrgencyBoard::Open(std::uint32_t card) {
  WatchForForks();
  const auto destroy = [](UrgencyBoard* board) {
    if (!InForkedChild()) delete board;  // a child has no such thread to wait for
  };
  std::shared_ptr<UrgencyBoard> board(new UrgencyBoard(card), destroy);
  board->watcher_ = std::thread(&UrgencyBoard::Watch, board.get());
  return board;
}

void UrgencyBoard::MoveTo(int folder) {
  auto opened = std::make_unique<UnsharedFile>(folder, ".", O_RDONLY | O_DIRECTORY);
  const std::lock_guard lock(mutex_);
  if (!closed_) locks_.MoveTo(std::move(opened));
}

void UrgencyBoard::Close() {
  if (InForkedChild()) return;
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  locks_.MoveTo(nullptr);
  const std::deque<Member> members = std::exchange(members_, {});
  lock.unlock();
  changed_.notify_one();
  if (watcher_.joinable()) watcher_.join();
}

std::size_t UrgencyBoard::Enrol(int rank) {
  if (rank < 0 || rank >= UrgencyLocks::kRanks) throw ConfigError("a rank is from 0 to 15");
  const std::lock_guard lock(mutex_);
  members_.push_back({rank});
  locks_.Enrol(rank);
  return members_.size() - 1;
}

void UrgencyBoard::BeginSection(std::size_t member) {
  if (InForkedChild()) return;
  const std::lock_guard lock(mutex_);
  if (!closed_ && ++members_[member].sections == 1) Show();
}

void UrgencyBoard::EndSection(std::size_t member, Ends ends) {
  if (InForkedChild()) return;
  std::unique_lock lock(mutex_);
  if (closed_) return;
  const bool wakes = !ends.empty() && !std::exchange(polling_, true);
  --members_[member].sections;
  members_[member].unfinished.swap(ends);
  Show();
  lock.unlock();
  if (wakes) changed_.notify_one();
}

bool UrgencyBoard::HasMemberAbove(int rank) {
  RefuseInForkedChild();
  const std::lock_guard lock(mutex_);
  return locks_.HasMemberAbove(rank);
}

bool UrgencyBoard::HasUrgentWorkAbove(int rank) {
  const std::lock_guard lock(mutex_);
  return locks_.HasUrgentWorkAbove(rank);
}

void UrgencyBoard::Show() {
  unsigned ranks = 0;
  for (const Member& member : members_) {
    if (member.sections > 0 || !member.unfinished.empty()) ranks |= 1U << member.rank;
  }
  locks_.Show(ranks);
}

void UrgencyBoard::Watch() {
  std::unique_lock lock(mutex_);
  while (!closed_) {
    if (!polling_) changed_.wait_for(lock, kRenewal);
    if (polling_) changed_.wait_for(lock, kPollInterval);
    for (std::size_t index = 0; index < members_.size(); ++index) {
      if (members_[index].unfinished.empty()) continue;
      Ends ends = members_[index].unfinished;
      lock.unlock();
      const bool over = std::ranges::all_of(ends, IsOver);
      lock.lock();
      if (over && !closed_ && members_[index].unfinished == ends) {
        members_[index].unfinished.clear();
      }
      lock.unlock();
      ends.clear();  // which calls the driver
      lock.lock();
    }
    polling_ = std::ranges::any_of(members_, [](const Member& m) { return !m.unfinished.empty(); });
    Show();
  }
}

}  // namespace gpustream
