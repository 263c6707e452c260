#include "stream/urgency_board.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "driver/fork.hpp"

namespace gpustream {
namespace {

constexpr std::chrono::milliseconds kPeriod{500};
constexpr std::chrono::milliseconds kRenewal{100};
constexpr std::chrono::microseconds kPollInterval{100};
constexpr std::uint64_t kMembersPeriod = 0;

// Unlike the monotonic clock, it is the same in every container.
std::uint64_t PresentPeriod() {
  return std::chrono::system_clock::now().time_since_epoch() / kPeriod;
}

struct flock RanksOf(std::uint64_t card, std::uint64_t period, short type, int first, int count) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = static_cast<off_t>(card << 39 | period << 4) + first;
  lock.l_len = count;
  return lock;
}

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
  std::shared_ptr<UrgencyBoard> board(new UrgencyBoard(card & 0xFFFFFF), destroy);
  board->watcher_ = std::thread(&UrgencyBoard::Watch, board.get());
  return board;
}

void UrgencyBoard::MoveTo(int folder) {
  auto opened = std::make_unique<UnsharedFile>(folder, ".", O_RDONLY | O_DIRECTORY);
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  folder_ = std::move(opened);
  for (const Member& member : members_) SetLocks(F_RDLCK, kMembersPeriod, 1U << member.rank);
  SetLocks(F_RDLCK, shown_period_, shown_ranks_);
}

void UrgencyBoard::Close() {
  if (InForkedChild()) return;
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  folder_.reset();
  const std::deque<Member> members = std::exchange(members_, {});
  lock.unlock();
  changed_.notify_one();
  if (watcher_.joinable()) watcher_.join();
}

std::size_t UrgencyBoard::Enrol(int rank) {
  if (rank < 0 || rank >= kRanks) throw ConfigError("a rank is from 0 to 15");
  const std::lock_guard lock(mutex_);
  members_.push_back({rank});
  SetLocks(F_RDLCK, kMembersPeriod, 1U << rank);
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
  return IsLockedAbove(kMembersPeriod, rank);
}

bool UrgencyBoard::HasUrgentWorkAbove(int rank) {
  const std::lock_guard lock(mutex_);
  // A lock only moves forward, and is taken anew before it is let go, so this order misses none.
  for (std::uint64_t period = PresentPeriod() - 1; period <= PresentPeriod(); ++period) {
    if (IsLockedAbove(period, rank)) return true;
  }
  return false;
}

void UrgencyBoard::Show() {
  unsigned ranks = 0;
  for (const Member& member : members_) {
    if (member.sections > 0 || !member.unfinished.empty()) ranks |= 1U << member.rank;
  }
  const std::uint64_t period = PresentPeriod();
  const unsigned kept = period == shown_period_ ? ranks & shown_ranks_ : 0;
  SetLocks(F_RDLCK, period, ranks & ~kept);
  SetLocks(F_UNLCK, shown_period_, shown_ranks_ & ~kept);
  shown_ranks_ = ranks;
  shown_period_ = period;
}

// A lock that the kernel refuses costs pacing, and must not cost the request.
void UrgencyBoard::SetLocks(short type, std::uint64_t period, unsigned ranks) const {
  for (; folder_ && ranks != 0; ranks &= ranks - 1) {
    struct flock lock = RanksOf(card_, period, type, std::countr_zero(ranks), 1);
    fcntl(folder_->descriptor(), F_OFD_SETLK, &lock);
  }
}

bool UrgencyBoard::IsLockedAbove(std::uint64_t period, int rank) const {
  if (!folder_ || rank <= 0) return false;
  struct flock lock = RanksOf(card_, period, F_WRLCK, 0, rank);
  return fcntl(folder_->descriptor(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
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
