// This process's part of its job's memory, on each card.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>

#include "preload/keeper.hpp"
#include "preload/real_driver.hpp"

namespace gpustream::preload {

// Writes a line to the program's standard error.
void Say(const std::string& text);

struct Card {
  CUdevice device = kNoDevice;
  std::string uuid;
  std::string description;  // as the keeper reads it
  // The rest is set once the keeper has answered, and `counts` last.
  int index = 0;
  int place = 0;
  std::uint32_t board = 0;
  std::atomic<JobPage::Card*> counts = nullptr;
  // Whether the keeper has counted this process's context.
  std::atomic<bool> is_admitted = false;
  // The context of a thread that is waiting for the keeper, in which to read the free memory.
  std::atomic<CUcontext> waiting_context = nullptr;
};

class Account {
 public:
  // `on_new_card` is called when the driver has described a card, and so has started.
  Account(Keeper::Listener listener, void (*on_new_card)())
      : keeper_(std::move(listener)), on_new_card_(on_new_card) {}

  Keeper& keeper() noexcept { return keeper_; }

  // Null for kNoDevice. This claims nothing.
  Card* Find(CUdevice device);
  // The cards on which this process has been given memory.
  void ForEachAdmitted(const std::function<void(Card&)>& visit);

  // No bytes at all is a request too: it fails if the job is refused, or holds more than it may.
  bool Take(Card& card, std::uint64_t bytes);
  // Counts a change that needs no leave, or that the driver has made already.
  static void Add(Card& card, std::int64_t bytes);

  // What the program is told of a card.
  void ReportTotal(CUdevice device, std::size_t* total_bytes);
  void ReportFree(CUdevice device, std::size_t* free_bytes);
  // The truth about a card, for the keeper. Empty if this process has no context there.
  std::string ReadFreeBytes(const std::string& uuid);

  // Why the last request failed, if that was a moment ago. It is given out once.
  std::string TakeRefusal();

 private:
  static constexpr int kDevices = 64;

  Card* Describe(CUdevice device);
  Keeper::Reply AskAbout(Card& card, const char* verb, const std::string& more = "");

  Keeper keeper_;
  void (*on_new_card_)();
  std::array<std::atomic<Card*>, kDevices> cards_{};
  std::mutex introducing_;
  std::mutex refusal_mutex_;
  std::string refusal_;
  std::chrono::steady_clock::time_point refused_at_;
};

// Bytes that count against the job for as long as it lives.
class Charge {
 public:
  Charge(Account& account, Card& card) noexcept : account_(&account), card_(&card) {}
  Charge(Charge&& other) noexcept
      : account_(other.account_), card_(other.card_), bytes_(other.Detach()) {}
  Charge& operator=(Charge&&) = delete;
  ~Charge() { Account::Add(*card_, -static_cast<std::int64_t>(bytes_)); }

  Card& card() const noexcept { return *card_; }

  // A failure changes nothing.
  bool Resize(std::uint64_t bytes);
  // The bytes stay counted, and are the caller's to give back.
  std::uint64_t Detach() noexcept { return std::exchange(bytes_, 0); }

 private:
  Account* account_;
  Card* card_;
  std::uint64_t bytes_ = 0;
};

}  // namespace gpustream::preload
