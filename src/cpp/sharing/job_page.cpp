#include "sharing/job_page.hpp"

#include <sys/shm.h>

#include <cerrno>
#include <charconv>
#include <cstring>
#include <system_error>

namespace gpustream {
namespace {

JobPage* Map(int id) {
  void* address = shmat(id, nullptr, 0);
  return address == reinterpret_cast<void*>(-1) ? nullptr : static_cast<JobPage*>(address);
}

shmid_ds Describe(int id) {
  shmid_ds found{};
  shmctl(id, IPC_STAT, &found);
  return found;
}

}  // namespace

JobPage* JobPage::Create(const std::string& token) {
  const int id = shmget(IPC_PRIVATE, sizeof(JobPage), 0600);
  JobPage* page = id < 0 ? nullptr : Map(id);
  if (page == nullptr) throw std::system_error(errno, std::generic_category());
  // Linux keeps it, and lets others attach it, until its last process has gone.
  shmctl(id, IPC_RMID, nullptr);
  page->id = id;
  (std::to_string(id) + "-" + token).copy(page->name.data(), page->name.size() - 1);
  return page;
}

JobPage* JobPage::Attach(const char* name) noexcept {
  int id = -1;
  std::from_chars(name, name + std::strlen(name), id);
  // The id of a job that has ended may now be that of another program's memory.
  JobPage* page = Describe(id).shm_segsz == sizeof(JobPage) ? Map(id) : nullptr;
  if (page == nullptr || std::strncmp(page->name.data(), name, page->name.size()) == 0) return page;
  shmdt(page);
  return nullptr;
}

std::uint64_t JobPage::CountAttached() const noexcept { return Describe(id).shm_nattch; }

std::uint64_t JobPage::Held(int card) const noexcept {
  std::uint64_t sum = 0;
  for (int place = places_used; place-- > 0;) sum += cards[card].held_bytes[place];
  return sum;
}

bool JobPage::TryAdd(int card, int place, std::uint64_t bytes) noexcept {
  Card& counts = cards[card];
  // Looking first keeps a hopeless request from getting another process refused.
  if (bytes > counts.granted_bytes || Held(card) + bytes > counts.granted_bytes) return false;
  // Of two processes that add at once, at least one sees the other's bytes. The keeper lowers the
  // grant before it sums, so it too sees these bytes, or else this sees the lower grant.
  counts.held_bytes[place] += bytes;
  const std::uint64_t held = Held(card);
  if (held > counts.granted_bytes) {
    counts.held_bytes[place] -= bytes;
    return false;
  }
  std::uint64_t peak = counts.peak_bytes;
  while (peak < held && !counts.peak_bytes.compare_exchange_weak(peak, held)) {
  }
  return true;
}

}  // namespace gpustream
