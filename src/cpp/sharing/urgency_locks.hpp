// How the processes on one GPU show each other that they have urgent work.
//
// They take read locks on bytes of the ledger's folder, which need no room on the disk and go when
// their process dies. The byte for a rank is
//
//   card << 39 | period << 4 | rank
//
// where the period counts half seconds of the wall clock. A reader looks at the present period and
// the one before, and a writer moves its lock along, so a stopped process is ignored within a
// second. Period 0 says only that a member of that rank exists. Other releases rely on this layout.
#pragma once

#include <cstdint>
#include <memory>

#include "sharing/unshared_file.hpp"

namespace gpustream {

// One process's locks for one card. No method blocks, and the caller keeps threads apart.
class UrgencyLocks {
 public:
  static constexpr int kRanks = 16;  // lower is more urgent

  // All processes derive `card` from the GPU's UUID, and its low 24 bits count.
  explicit UrgencyLocks(std::uint32_t card) noexcept : card_(card & 0xFFFFFF) {}

  // It shows and sees nothing while it has no folder.
  void MoveTo(std::unique_ptr<UnsharedFile> folder);

  void Enrol(int rank);
  // `ranks` has a bit for each rank with urgent work. Call it at least twice a second meanwhile.
  void Show(unsigned ranks);

  // Both are about other processes.
  bool HasMemberAbove(int rank) const;
  bool HasUrgentWorkAbove(int rank) const;

 private:
  void Set(short type, std::uint64_t period, unsigned ranks) const;
  bool IsLockedAbove(std::uint64_t period, int rank) const;

  std::uint64_t card_;
  std::unique_ptr<UnsharedFile> folder_;
  unsigned enrolled_ranks_ = 0;
  unsigned shown_ranks_ = 0;
  std::uint64_t shown_period_ = 0;
};

}  // namespace gpustream
