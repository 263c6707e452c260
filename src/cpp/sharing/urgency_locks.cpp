#include "sharing/urgency_locks.hpp"

#include <fcntl.h>

#include <bit>
#include <chrono>
#include <utility>

namespace gpustream {
namespace {

constexpr std::chrono::milliseconds kPeriod{500};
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

}  // namespace

void UrgencyLocks::MoveTo(std::unique_ptr<UnsharedFile> folder) {
  folder_ = std::move(folder);
  Set(F_RDLCK, kMembersPeriod, enrolled_ranks_);
  Set(F_RDLCK, shown_period_, shown_ranks_);
}

void UrgencyLocks::Enrol(int rank) {
  enrolled_ranks_ |= 1U << rank;
  Set(F_RDLCK, kMembersPeriod, 1U << rank);
}

void UrgencyLocks::Show(unsigned ranks) {
  const std::uint64_t period = PresentPeriod();
  const unsigned kept = period == shown_period_ ? ranks & shown_ranks_ : 0;
  Set(F_RDLCK, period, ranks & ~kept);
  Set(F_UNLCK, shown_period_, shown_ranks_ & ~kept);
  shown_ranks_ = ranks;
  shown_period_ = period;
}

bool UrgencyLocks::HasMemberAbove(int rank) const { return IsLockedAbove(kMembersPeriod, rank); }

bool UrgencyLocks::HasUrgentWorkAbove(int rank) const {
  // A lock only moves forward, and is taken anew before it is let go, so this order misses none.
  for (std::uint64_t period = PresentPeriod() - 1; period <= PresentPeriod(); ++period) {
    if (IsLockedAbove(period, rank)) return true;
  }
  return false;
}

// A lock that the kernel refuses costs pacing, and must not cost the request.
void UrgencyLocks::Set(short type, std::uint64_t period, unsigned ranks) const {
  for (; folder_ && ranks != 0; ranks &= ranks - 1) {
    struct flock lock = RanksOf(card_, period, type, std::countr_zero(ranks), 1);
    fcntl(folder_->descriptor(), F_OFD_SETLK, &lock);
  }
}

bool UrgencyLocks::IsLockedAbove(std::uint64_t period, int rank) const {
  if (!folder_ || rank <= 0) return false;
  struct flock lock = RanksOf(card_, period, F_WRLCK, 0, rank);
  return fcntl(folder_->descriptor(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace gpustream
