#include "preload/account.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string_view>

#include "preload/caches.hpp"
#include "sharing/uuid_text.hpp"

namespace gpustream::preload {
namespace {

// A library may try again, and collect garbage, before it raises its error.
constexpr std::chrono::seconds kRefusalLife{5};

}  // namespace

void Say(const std::string& text) {
  const std::string line = "gpustream: " + text + "\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
}

Card* Account::Describe(CUdevice device) {
  if (device < 0 || device >= kDevices) return nullptr;
  if (Card* known = cards_[device]) return known;
  CUuuid uuid{};
  std::size_t total_bytes = 0;
  int major = 0, minor = 0;
  std::array<char, 256> name{};
  if (real::DeviceTotalMem(&total_bytes, device) != CUDA_SUCCESS) return nullptr;
  real::DeviceGetUuid(&uuid, device);
  real::DeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  real::DeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device);
  real::DeviceGetName(name.data(), name.size() - 1, device);
  const bool is_simulated = std::string_view(name.data()).ends_with(" (simulated)");

  on_new_card_();
  auto card = std::make_unique<Card>();
  card->device = device;
  card->uuid = "GPU-" + UuidText(uuid.bytes);
  card->description = card->uuid + " " + std::to_string(device) + " " +
                      std::to_string(total_bytes) + " " + std::to_string(major) + "." +
                      std::to_string(minor) + (is_simulated ? " 1" : " 0");
  Card* first = nullptr;
  return cards_[device].compare_exchange_strong(first, card.get()) ? card.release() : first;
}

Card* Account::Find(CUdevice device) {
  Card* card = Describe(device);
  if (card == nullptr || card->counts != nullptr) return card;
  const std::lock_guard lock(introducing_);
  if (card->counts != nullptr) return card;
  if (const Keeper::Reply reply = AskAbout(*card, "card"); reply.is_yes) {
    char* rest = nullptr;
    card->index = static_cast<int>(std::strtoul(reply.text.c_str(), &rest, 10));
    card->place = static_cast<int>(std::strtoul(rest, &rest, 10));
    card->board = static_cast<std::uint32_t>(std::strtoul(rest, &rest, 10));
    card->counts = &ThePage()->cards[card->index];
  }
  return card;
}

void Account::ForEachAdmitted(const std::function<void(Card&)>& visit) {
  for (Card* card : cards_) {
    if (card != nullptr && card->is_admitted) visit(*card);
  }
}

Keeper::Reply Account::AskAbout(Card& card, const char* verb, const std::string& more) {
  if (CurrentDevice() == card.device) card.waiting_context = CurrentContext();
  Keeper::Reply reply = keeper_.Ask(std::string(verb) + " " + card.description + more);
  card.waiting_context = nullptr;
  return reply;
}

bool Account::Take(Card& card, std::uint64_t bytes) {
  if (card.is_admitted && ThePage()->TryAdd(card.index, card.place, bytes)) return true;
  const SparedCaches spared;
  // For a card that the keeper has not accepted, this is only to hear why.
  const Keeper::Reply reply = card.counts == nullptr
                                  ? AskAbout(card, "card")
                                  : AskAbout(card, "take", " " + std::to_string(bytes));
  if (reply.is_yes && card.counts == nullptr) return Take(*Find(card.device), bytes);
  if (reply.is_yes) return card.is_admitted = true;

  const std::lock_guard lock(refusal_mutex_);
  // Once only, since libraries often ask again for less.
  if (refused_at_ == decltype(refused_at_){}) Say(reply.text);
  refusal_ = reply.text;
  refused_at_ = std::chrono::steady_clock::now();
  return false;
}

void Account::Add(Card& card, std::int64_t bytes) {
  if (bytes != 0 && card.counts != nullptr) card.counts.load()->held_bytes[card.place] += bytes;
}

void Account::ReportTotal(CUdevice device, std::size_t* total_bytes) {
  const Card* card = Find(device);
  if (total_bytes == nullptr || card == nullptr || card->counts == nullptr) return;
  if (const std::size_t size_bytes = card->counts.load()->size_bytes) {
    *total_bytes = std::min(*total_bytes, size_bytes);
  }
}

void Account::ReportFree(CUdevice device, std::size_t* free_bytes) {
  Card* card = Find(device);
  if (free_bytes == nullptr || card == nullptr || card->counts == nullptr) return;
  const JobPage::Card& counts = *card->counts;
  const std::uint64_t granted_bytes = counts.granted_bytes;
  std::size_t room_bytes = granted_bytes - std::min(granted_bytes, ThePage()->Held(card->index));
  // Short of its whole cap, what it could get depends on the other tenants.
  if (granted_bytes == 0 || granted_bytes != counts.size_bytes) {
    const Keeper::Reply reply = AskAbout(*card, "room");
    if (reply.is_yes) room_bytes = std::strtoull(reply.text.c_str(), nullptr, 10);
  }
  *free_bytes = std::min(*free_bytes, room_bytes);
}

std::string Account::ReadFreeBytes(const std::string& uuid) {
  const Card* card = nullptr;
  for (CUdevice device = 0; card == nullptr || card->uuid != uuid; ++device) {
    CUdevice listed = kNoDevice;
    if (real::DeviceGet(&listed, device) != CUDA_SUCCESS) return {};
    card = Describe(listed);
  }
  CUcontext context = card->waiting_context;
  if (context == nullptr) context = PrimaryContext(card->device);
  if (context == nullptr) return {};
  const RelaxedCapture relaxed;
  const ContextScope scope(context);
  std::size_t free_bytes = 0, total_bytes = 0;
  const bool is_read = real::MemGetInfo(&free_bytes, &total_bytes) == CUDA_SUCCESS;
  return is_read ? std::to_string(free_bytes) : "";
}

std::string Account::TakeRefusal() {
  const std::lock_guard lock(refusal_mutex_);
  const bool is_fresh = std::chrono::steady_clock::now() - refused_at_ < kRefusalLife;
  return is_fresh ? std::exchange(refusal_, {}) : "";
}

bool Charge::Resize(std::uint64_t bytes) {
  if (bytes > bytes_ || !card_->is_admitted) {
    if (!account_->Take(*card_, bytes - bytes_)) return false;
  } else {
    Account::Add(*card_, -static_cast<std::int64_t>(bytes_ - bytes));
  }
  bytes_ = bytes;
  return true;
}

}  // namespace gpustream::preload
