// What the processes of one job and its keeper have in shared memory.
//
// Each process counts its own bytes in a place of its own, and there is no total and no lock. So a
// process that is killed at any instant leaves nothing that the keeper cannot clear.
//
// It is System V memory, because that needs no descriptor in the program, cannot be truncated, and
// goes with its last process. The kernel also counts the processes that have it.
#pragma once

#include <array>
#include <atomic>
#include <climits>
#include <cstdint>
#include <string>

namespace gpustream {

struct JobPage {
  using Count = std::atomic<std::uint64_t>;
  static constexpr int kCards = 32;
  static constexpr int kPlaces = 256;
  // The start of a job's name is the address of its keeper. The rest is a secret.
  static constexpr std::size_t kAddressLength = 24;

  enum class Pacing : std::uint8_t { kNone, kUrgent, kGivesWay };

  struct Card {
    Count size_bytes;     // to report as the card's size, or 0 for its own
    Count granted_bytes;  // what the job may hold without asking its keeper
    Count peak_bytes;
    Count paused_ns;
    std::array<Count, kPlaces> held_bytes;
  };

  // The name is the memory's id, a dash and `token`. Throws std::system_error.
  static JobPage* Create(const std::string& token);
  // Null unless that job exists and is this user's. The page stays until exec or exit.
  static JobPage* Attach(const char* name) noexcept;
  std::uint64_t CountAttached() const noexcept;

  std::uint64_t Held(int card) const noexcept;
  // Fails, and adds nothing, if the job would then hold more than it was granted.
  bool TryAdd(int card, int place, std::uint64_t bytes) noexcept;

  int id;
  std::array<char, 64> name;
  std::array<char, PATH_MAX> ledger;
  Pacing pacing;
  int rank;
  double min_share;

  std::atomic<int> places_used;
  Count ledger_openings;  // rises when the keeper has opened the folder, also anew
  Count contested_cards;  // a bit for each card that has a more urgent tenant
  std::array<Card, kCards> cards;
};

}  // namespace gpustream
