// The seeded model's second machine: three devices that swap, on a card with room for half of them.
//
// Chunks are written in stripes by queued work that the test never waits for, on streams that it
// holds at random. A read-back compares every byte. Include it in one file of a program.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "memory/census.hpp"
#include "memory/swap/swapper.hpp"
#include "repeatable.hpp"
#include "stream/stream_set.hpp"
#include "watched_driver.hpp"

namespace gpustream::test {

// How often each outcome came, to show that the runs reach it.
using Tally = std::map<std::string, std::uint64_t>;

class SwappingMachine {
 public:
  SwappingMachine(const Host& host, int seed, Sabotage sabotage, Tally& tally)
      : host_(host),
        context_(Context::OfGpu(Watch::LoadDriver(host), 0)),
        scope_(*context_),
        random_(seed),
        sabotage_(sabotage),
        tally_(tally),
        budget_bytes_((seed % 4 == 0 ? 2 : 16) * SwapSpace::kSlabBytes),
        other_(GpuStream::Create(context_, 0)),
        legacy_(GpuStream::FromHandle(*context_, nullptr)) {
    host.sim.seed(seed);
    host.driver.MemHostAlloc(reinterpret_cast<void**>(&seen_), kLargest, 0);
    const auto swapper = std::make_shared<Swapper>(
        context_, std::make_shared<SwapSpace>(context_, budget_bytes_), std::chrono::seconds(1));
    for (Device& device : devices_) {
      device.streams = std::make_shared<StreamSet>(context_);
      device.stream = device.streams->Create(0);
      device.allocator.emplace(context_, AllocatorOptions{.name = "device",
                                                          .limit_bytes = kLimit,
                                                          .grow = true,
                                                          .swapper = swapper,
                                                          .rank = static_cast<int>(Below(2)),
                                                          .streams = device.streams});
      device.allocator->EnableSwapping();
    }
    card_bytes_ = context_->ReadFreeBytes();
    ChangeTheRoom();
  }

  ~SwappingMachine() {
    host_.sim.cancel_failures();
    host_.sim.set_sticky_error(0);
    ReleaseStreams();
    host_.sim.drain();
    host_.sim.set_foreign_bytes(0, 0);
    for (const Live& chunk : live_) chunk.device->allocator->Free(chunk.allocation.chunk);
    for (Device& device : devices_) {
      device.block.reset();
      device.allocator.reset();
    }
    host_.driver.MemFreeHost.Release(seen_);
  }

  void Run() {
    using Self = SwappingMachine;
    std::vector<void (Self::*)()> steps;
    for (const auto& [step, weight] : {std::pair(&Self::Allocate, 10),
                                       {&Self::Free, 6},
                                       {&Self::WriteAny, 5},
                                       {&Self::ReadAny, 2},
                                       {&Self::Sleep, 3},
                                       {&Self::OpenOrEndBlock, 3},
                                       {&Self::HoldOrRelease, 2},
                                       {&Self::ChangeTheRoom, 1},
                                       {&Self::Trim, 1},
                                       {&Self::Resize, 1}}) {
      steps.insert(steps.end(), weight, step);
    }
    inject_failures_ = OneIn(2);
    for (int i = 0; i < kSteps; ++i) {
      (this->*steps[Below(steps.size())])();
      CheckAccounts();
    }
    inject_failures_ = false;
    ReleaseStreams();
    host_.sim.set_foreign_bytes(0, 0);
    for (Live& chunk : live_) Expect(ReadBack(chunk), "it cannot wake on an empty card");
    for (Device& device : devices_) tally_["swap-outs"] += device.allocator->Stats().swap_outs;
  }

 private:
  static constexpr int kSteps = 150;
  static constexpr std::size_t kMiB = 1 << 20;
  static constexpr std::size_t kLargest = 40 * kMiB;  // more than a page, and than a slab
  static constexpr std::size_t kLimit = 64 * kMiB;

  struct Device {
    std::shared_ptr<StreamSet> streams;
    std::shared_ptr<GpuStream> stream;
    std::optional<Allocator> allocator;
    std::optional<Hold> block;
  };

  struct Live {
    Device* device;
    Allocation allocation;
    std::size_t nbytes;
    bool may_leave;
    std::map<std::size_t, unsigned char> stripes = {};  // by where each ends
    std::shared_ptr<GpuEvent> last_use = nullptr;
  };

  std::size_t Below(std::size_t bound) { return random_() % bound; }
  bool OneIn(std::size_t count) { return Below(count) == 0; }
  Device& AnyDevice() { return devices_[Below(devices_.size())]; }
  const std::shared_ptr<GpuStream>& AnyStream(const Device& device) {
    if (!OneIn(4)) return device.stream;
    return OneIn(2) ? other_ : legacy_;
  }

  // Calls the allocator, perhaps with a failing driver. Returns whether it succeeded.
  template <typename Call>
  bool Ask(Call&& call) {
    const bool inject = inject_failures_ && OneIn(4);
    if (inject) host_.sim.fail(nullptr, 1 + Below(OneIn(2) ? 60 : 600), 1, CUDA_ERROR_UNKNOWN);
    TestClock::SetRunning(true);
    std::string refusal;
    try {
      const Watch watch(sabotage_, [&] {
        if (!held_.empty()) host_.sim.release(held_.extract(held_.begin()).value());
      });
      call();
    } catch (const Error& error) {
      refusal = error.what();
    }
    TestClock::SetRunning(false);
    if (inject && host_.sim.cancel_failures() == 0) ++tally_["driver failures while swapping"];
    for (const char* cause : {"swap_space", "enough room", "swap_wait_s"}) {
      tally_[cause] += refusal.find(cause) != std::string::npos ? 1 : 0;
    }
    const std::string violations = host_.sim.take_violations();
    Expect(violations.empty(), "misuse: " + violations);
    return refusal.empty();
  }

  std::optional<Hold> Wake(Device& device) {
    const MemoryStats before = device.allocator->Stats();
    std::optional<Hold> hold;
    Ask([&] { hold.emplace(device.allocator->Wake()); });
    const MemoryStats after = device.allocator->Stats();
    Expect(after.swapped_bytes == (hold ? 0 : before.swapped_bytes), "a wake is all or nothing");
    Expect(hold || after.reserved_bytes <= before.reserved_bytes, "a failed wake keeps memory");
    ++tally_[!hold ? "refused wakes" : before.swapped_bytes > 0 ? "wakes" : "was awake"];
    return hold;
  }

  void Write(Live& chunk, const std::shared_ptr<GpuStream>& stream) {
    chunk.device->allocator->RecordStream(chunk.allocation.chunk, stream);
    if (chunk.last_use) stream->Wait(*chunk.last_use);
    chunk.stripes.clear();
    for (std::size_t at = 0; at < chunk.nbytes;) {
      const std::size_t end = std::min(chunk.nbytes, at + 1 + Below(chunk.nbytes / 3 + 1));
      chunk.stripes[end] = static_cast<unsigned char>(random_());
      stream->Fill(chunk.allocation.address + at, chunk.stripes[end], end - at);
      at = end;
    }
    chunk.last_use = std::make_shared<GpuEvent>(context_);
    stream->Record(*chunk.last_use);
  }

  // What may not leave is read without a wake.
  bool ReadBack(Live& chunk) {
    const std::optional<Hold> hold = chunk.may_leave ? Wake(*chunk.device) : Hold();
    if (!hold) return false;
    ReleaseStreams();
    other_->Wait(*chunk.last_use);
    other_->Download(seen_, chunk.allocation.address, chunk.nbytes);
    other_->Synchronize();
    for (std::size_t at = 0; const auto& [end, byte] : chunk.stripes) {
      Expect(seen_[at] == byte && std::memcmp(seen_ + at, seen_ + at + 1, end - at - 1) == 0,
             "wrong data");
      at = end;
    }
    tally_["bytes read back"] += chunk.nbytes;
    return true;
  }

  void Allocate() {
    Device& device = AnyDevice();
    const std::size_t most_bytes = OneIn(12) ? kLargest : std::size_t{1} << (16 + Below(8));
    Live chunk{&device, {}, 1 + Below(most_bytes), !OneIn(4)};
    const std::optional<Hold> hold = chunk.may_leave ? Wake(device) : Hold();
    const auto& stream = AnyStream(device);
    if (!hold || !Ask([&] {
          chunk.allocation = device.allocator->Allocate(chunk.nbytes, stream, {chunk.may_leave});
        })) {
      return;
    }
    if (OneIn(2)) device.allocator->MarkLent(chunk.allocation.chunk);
    if (chunk.may_leave && OneIn(30)) {
      device.allocator->Keep(chunk.allocation.chunk);
      chunk.may_leave = false;
      ++tally_["chunks kept"];
    }
    Write(live_.emplace_back(chunk), stream);
  }

  void Free() {
    if (live_.empty()) return;
    const auto chunk = live_.begin() + static_cast<std::ptrdiff_t>(Below(live_.size()));
    Allocator& allocator = *chunk->device->allocator;
    const std::size_t swapped_bytes = allocator.Stats().swapped_bytes;
    Ask([&] { allocator.Free(chunk->allocation.chunk); });
    tally_["frees while asleep"] += allocator.Stats().swapped_bytes < swapped_bytes ? 1 : 0;
    live_.erase(chunk);
  }

  void WriteAny() {
    if (live_.empty()) return;
    Live& chunk = live_[Below(live_.size())];
    if (const auto hold = Wake(*chunk.device)) Write(chunk, AnyStream(*chunk.device));
  }

  void ReadAny() {
    if (!live_.empty()) ReadBack(live_[Below(live_.size())]);
  }

  void Sleep() {
    Device& device = AnyDevice();
    const bool was_awake = !device.allocator->IsAway();
    const bool slept = Ask([&] { device.allocator->Sleep(); });
    const std::size_t swapped_bytes = device.allocator->Stats().swapped_bytes;
    Expect(!slept || !device.block, "it slept inside a block");
    Expect(slept || !was_awake || swapped_bytes == 0, "a failed sleep left it on the host");
    const auto is_kept = [&](const Live& each) {
      return each.device == &device && !each.may_leave && each.allocation.chunk->swappable;
    };
    if (slept && std::ranges::none_of(live_, is_kept)) {
      Expect(swapped_bytes == InUse(device, true), "exactly the live bytes leave");
    }
    ++tally_[slept ? "sleeps" : "refused sleeps"];
  }

  void OpenOrEndBlock() {
    Device& device = AnyDevice();
    if (device.block || OneIn(2)) return device.block.reset();
    if (auto hold = Wake(device)) device.block.emplace(std::move(*hold));
  }

  void HoldOrRelease() {
    CUstream handle = AnyStream(AnyDevice())->handle();
    if (held_.insert(handle).second) return host_.sim.hold(handle);
    host_.sim.release(held_.extract(handle).value());
  }

  void ReleaseStreams() {
    while (!held_.empty()) host_.sim.release(held_.extract(held_.begin()).value());
  }

  // Another process has all the rest of the card.
  void ChangeTheRoom() {
    const std::size_t room_bytes = std::max(OnTheCard(), 16 * kMiB + Below(48 * kMiB));
    Expect(host_.sim.set_foreign_bytes(0, card_bytes_ - room_bytes));
  }

  void Trim() {
    Device& device = AnyDevice();
    Ask([&] { device.allocator->Trim(); });
  }

  void Resize() {
    Allocator& allocator = *AnyDevice().allocator;
    const std::size_t limit_bytes = OneIn(2) ? kLimit : Below(kLimit);
    Ask([&] { Allocator::SetLimits({{{&allocator, limit_bytes}}}); });
  }

  std::size_t InUse(const Device& device, bool only_swappable) const {
    std::size_t bytes = 0;
    for (const Live& chunk : live_) {
      if (chunk.device != &device || (only_swappable && !chunk.may_leave)) continue;
      bytes += RoundUp(chunk.nbytes, kChunkAlignment);
    }
    return bytes;
  }

  std::size_t OnTheCard() const { return Host::Count(host_.sim.live_handles(), "device_bytes"); }

  void CheckAccounts() {
    std::size_t reserved_bytes = Census::Get().SumOnGpu(*context_, &Counters::surplus_bytes);
    for (const Device& device : devices_) {
      const MemoryStats stats = device.allocator->Stats();
      Expect(stats.in_use_bytes == InUse(device, false));
      Expect(stats.reserved_bytes + stats.swapped_bytes <= stats.limit_bytes, "over the limit");
      Expect(stats.swapped_bytes <= (device.block ? 0 : InUse(device, true)), "too much has left");
      reserved_bytes += stats.reserved_bytes;
    }
    Expect(reserved_bytes == OnTheCard());
    Expect(Host::Count(host_.sim.live_handles(), "pinned_bytes") <= budget_bytes_ + kLargest);
  }

  const Host& host_;
  const std::shared_ptr<Context> context_;
  const ContextScope scope_;
  std::mt19937_64 random_;
  const Sabotage sabotage_;
  Tally& tally_;
  const std::size_t budget_bytes_;
  const std::shared_ptr<GpuStream> other_;  // of no device
  const std::shared_ptr<GpuStream> legacy_;

  std::array<Device, 3> devices_;
  std::vector<Live> live_;
  std::set<CUstream> held_;
  std::size_t card_bytes_ = 0;
  bool inject_failures_ = false;
  unsigned char* seen_ = nullptr;  // pinned
};

}  // namespace gpustream::test
