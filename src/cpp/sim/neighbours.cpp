#include "sim/neighbours.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

namespace gpustream::sim {
namespace {

// Process ids are below 2^22, and offsets below 2^63.
constexpr off_t kBytesPerProcess = off_t{1} << 41;

struct flock LockOn(short type, off_t start, off_t end) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = start;
  lock.l_len = end - start;
  return lock;
}

}  // namespace

bool Neighbours::Join(const std::string& card_file) {
  file_ = open(card_file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  return file_ >= 0;
}

void Neighbours::Hold(std::uint64_t bytes) const {
  if (file_ < 0) return;
  const off_t start = getpid() * kBytesPerProcess;
  const off_t last = start + (kBytesPerProcess - 1);
  const off_t end = start + static_cast<off_t>(std::min<std::uint64_t>(bytes, last - start - 1));
  struct flock held = LockOn(F_RDLCK, start, end);
  struct flock rest = LockOn(F_UNLCK, end, last);
  if (bytes > 0) fcntl(file_, F_SETLK, &held);
  fcntl(file_, F_SETLK, &rest);
}

std::uint64_t Neighbours::HeldBytes() const {
  if (file_ < 0) return 0;
  std::uint64_t bytes = 0;
  // A query gives any one lock of another process, so look on both sides of each.
  std::vector<std::pair<off_t, off_t>> unseen{{0, std::numeric_limits<off_t>::max()}};
  while (!unseen.empty()) {
    const auto [start, end] = unseen.back();
    unseen.pop_back();
    struct flock lock = LockOn(F_WRLCK, start, end);
    if (start >= end || fcntl(file_, F_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) continue;
    bytes += lock.l_len;
    unseen.emplace_back(start, lock.l_start);
    const off_t room = end - lock.l_start;
    if (room > kBytesPerProcess) unseen.emplace_back(lock.l_start + kBytesPerProcess, end);
  }
  return bytes;
}

}  // namespace gpustream::sim
