// A seeded state machine: two allocators and five streams, against a list of the live chunks.
//
// Every chunk is filled and read back by queued work that the test never waits for, so a missing
// wait in the allocator shows as wrong data, or as an unmap that the simulator refuses.
//
// In a run with a neighbour, a third device has work that is held from start to end. Nothing may
// wait for it: every call returns, and in the end all other streams drain.
#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "memory/allocator.hpp"
#include "memory/census.hpp"
#include "repeatable.hpp"
#include "swapping_model.hpp"
#include "watched_driver.hpp"

namespace gpustream::test {
namespace {

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kGranule = 2 * kMiB;
constexpr int kSteps = 300;
constexpr int kQuickSeeds = 24;

void BeginCapture(const Host& host, const GpuStream& stream) {
  host.Find<PFN_cuStreamBeginCapture_v10010>("cuStreamBeginCapture", 10010)(
      stream.handle(), CU_STREAM_CAPTURE_MODE_GLOBAL);
}

void EndCapture(const Host& host, const GpuStream& stream) {
  CUgraph graph = nullptr;
  Expect(host.Find<PFN_cuStreamEndCapture_v10000>("cuStreamEndCapture", 10000)(
             stream.handle(), &graph) == CUDA_SUCCESS);
  host.Find<PFN_cuGraphDestroy_v10000>("cuGraphDestroy", 10000)(graph);
}

class Neighbour {
 public:
  Neighbour(const Host& host, const std::shared_ptr<Context>& context)
      : host_(host),
        stream_(GpuStream::Create(context, 0)),
        allocator_(context, {"neighbour", kGranule, true}),
        job_(allocator_.Allocate(1, stream_)) {
    host.sim.hold(stream_->handle());
    stream_->Fill(job_.address, 1, 1);
  }

  ~Neighbour() {
    host_.sim.release(stream_->handle());
    host_.sim.drain();
    allocator_.Free(job_.chunk);
  }

  GpuStream& stream() const { return *stream_; }

 private:
  const Host& host_;
  std::shared_ptr<GpuStream> stream_;
  Allocator allocator_;
  Allocation job_;
};

class Machine {
 public:
  Machine(const Host& host, int seed, Sabotage sabotage, Tally& tally)
      : host_(host),
        context_(Context::OfGpu(Watch::LoadDriver(host), 0)),
        scope_(*context_),
        random_(seed),
        sabotage_(sabotage),
        tally_(tally),
        backing_(seed % 4 == 3 ? Backing::kRegions : Backing::kVirtualMemory),
        page_bytes_(seed % 4 == 2 ? 2 * kGranule : kGranule) {
    host.sim.seed(seed);
    host.driver.MemHostAlloc(reinterpret_cast<void**>(&seen_), kMostSamples, 0);
    for (int i = 0; i < kOwnStreams; ++i) streams_[i] = GpuStream::Create(context_, 0);
    streams_[kLegacy] = GpuStream::FromHandle(*context_, nullptr);
    streams_[kForeign] = GpuStream::FromHandle(*context_, context_->CreateStream(0));
    if (seed % 3 == 1) neighbour_.emplace(host, context_);
    for (Device& device : devices_) {
      device.grow = !OneIn(page_bytes_ == kGranule ? 2 : 6);  // large devices are slow to fill
      device.limit = RandomLimit();
      // The first limit decides the size of a page.
      const std::size_t first = page_bytes_ == kGranule ? device.limit : 2048 * page_bytes_;
      device.allocator.emplace(context_, AllocatorOptions{"device", first, device.grow, backing_});
      Allocator::SetLimits({{{&*device.allocator, device.limit}}});
    }
  }

  ~Machine() {
    host_.sim.cancel_failures();
    host_.sim.set_sticky_error(0);
    CleanUp([this] { Calm(); });
    host_.sim.drain();
    for (const Live& chunk : live_) chunk.device->allocator->Free(chunk.allocation.chunk);
    for (Device& device : devices_) device.allocator.reset();
    host_.driver.StreamDestroy.Release(streams_[kForeign]->handle());
    neighbour_.reset();
    host_.driver.MemFreeHost.Release(seen_);
  }

  void Run() {
    using Step = void (Machine::*)();
    std::vector<Step> steps;
    const auto add = [&](Step step, int weight, bool optional) {
      if (!optional || !OneIn(3)) steps.insert(steps.end(), weight, step);
    };
    add(&Machine::Allocate, 16, false);
    add(&Machine::Free, 13, false);
    add(&Machine::HoldOrRelease, 4, false);
    add(&Machine::UseOnAnotherStream, 5, true);
    add(&Machine::LendAndSlip, 2, true);
    add(&Machine::Trim, 1, true);
    add(&Machine::Resize, 2, true);
    add(&Machine::ReplaceStream, 1, true);
    add(&Machine::BeginOrEndCapture, 1, true);
    add(&Machine::CrowdOrLeaveTheCard, 1, true);
    inject_failures_ = OneIn(2);
    for (int i = 0; i < kSteps; ++i) {
      (this->*steps[Below(steps.size())])();
      CheckAccounts();
    }
    Finish();
  }

 private:
  static constexpr int kOwnStreams = 3;  // the first is never closed and never captures
  static constexpr int kLegacy = 3;
  static constexpr int kForeign = 4;
  static constexpr std::size_t kMostSamples = 8 * kSteps;

  struct Device {
    std::optional<Allocator> allocator;
    std::size_t limit = 0;
    std::size_t highest_limit = 0;
    bool grow = false;
    bool has_lent = false;

    std::size_t capacity() const { return RoundDown(limit, kGranule); }
    std::size_t SurplusAllowed(std::size_t page_bytes) const {
      return has_lent ? std::max(highest_limit, limit) - capacity() + page_bytes : 0;
    }
  };

  struct Refusal {
    std::string text;
    std::optional<Shortage> shortage = std::nullopt;
    bool is_conflict = false;
  };

  struct Live {
    Device* device;
    Allocation allocation;
    std::size_t nbytes;
    unsigned char tag = 0;
    std::shared_ptr<GpuEvent> last_use = nullptr;
    std::weak_ptr<GpuStream> last_stream = {};
  };

  std::size_t Below(std::size_t bound) { return random_() % bound; }
  bool OneIn(std::size_t count) { return Below(count) == 0; }
  std::size_t RandomLimit() { return Below(40 * kMiB) + (OneIn(10) ? 0 : 8 * kMiB); }

  const std::shared_ptr<GpuStream>& AnyStream() {
    const auto& stream = streams_[Below(streams_.size())];
    return stream == capturing_ ? streams_[0] : stream;
  }

  // Calls the allocator, perhaps with a failing driver. Returns its refusal, if any.
  template <typename Call>
  std::optional<Refusal> Ask(bool may_wait, Call&& call) {
    const bool inject = inject_failures_ && OneIn(6);
    if (inject) host_.sim.fail(nullptr, 1 + Below(OneIn(2) ? 20 : 120), 1, CUDA_ERROR_UNKNOWN);
    std::optional<Refusal> refusal;
    // Only work that will not run is worth giving up on, however slow the machine.
    TestClock::SetRunning(neighbour_ || capturing_);
    bool stalled = false;
    const auto start = std::chrono::system_clock::now();
    try {
      const Watch watch(sabotage_, [&] {
        stalled = true;
        if (!held_.empty()) host_.sim.release(held_.extract(held_.begin()).value());
        Expect(std::chrono::system_clock::now() - start < std::chrono::seconds(30),
               "it never ended");
      });
      call();
    } catch (const DeviceOutOfMemory& error) {
      refusal = {.text = error.what(), .shortage = error.shortage};
    } catch (const ConflictError& error) {
      refusal = {.text = error.what(), .is_conflict = true};
    } catch (const Error& error) {
      refusal = {.text = error.what()};
    }
    failed_ = inject && host_.sim.cancel_failures() == 0;
    tally_["driver failures"] += failed_ ? 1 : 0;
    tally_["waits on the host"] += stalled ? 1 : 0;
    Expect(may_wait || !stalled, "it waited on the host");
    const std::string violations = host_.sim.take_violations();
    Expect(violations.empty(), "misuse: " + violations);
    return refusal;
  }

  // Queues a check of the chunk's last tag, then a new tag.
  void Use(Live& chunk, const std::shared_ptr<GpuStream>& stream) {
    if (chunk.nbytes == 0) return;
    const CUdeviceptr address = chunk.allocation.address;
    if (chunk.last_use) {
      if (chunk.last_stream.lock() != stream) stream->Wait(*chunk.last_use);
      for (const std::size_t offset : {std::size_t{0}, Below(chunk.nbytes), chunk.nbytes - 1}) {
        stream->Download(seen_ + expected_.size(), address + offset, 1);
        expected_.push_back(chunk.tag);
      }
    }
    chunk.tag = static_cast<unsigned char>(random_());
    stream->Fill(address, chunk.tag, chunk.nbytes);
    chunk.last_use = std::make_shared<GpuEvent>(context_);
    chunk.last_stream = stream;
    stream->Record(*chunk.last_use);
  }

  std::size_t InUse(const Device& device) const {
    std::size_t bytes = 0;
    for (const Live& chunk : live_) {
      if (chunk.device == &device) bytes += RoundUp(chunk.nbytes, kChunkAlignment);
    }
    return bytes;
  }

  // The most that the pages under live chunks can come to. With regions there is no such bound.
  std::size_t Pinned(const Device& device) const {
    std::set<CUdeviceptr> granules;
    for (const Live& chunk : live_) {
      if (chunk.device != &device || chunk.nbytes == 0) continue;
      if (backing_ == Backing::kRegions) return device.capacity();
      const CUdeviceptr last = (chunk.allocation.address + chunk.nbytes - 1) / kGranule;
      for (auto at = chunk.allocation.address / kGranule; at <= last; ++at) granules.insert(at);
    }
    return granules.size() * page_bytes_;
  }

  // Whether the limit alone decides what is possible.
  bool Undisturbed() const { return !failed_ && !crowded_ && !capturing_; }

  void Allocate() {
    Device& device = devices_[Below(2)];
    const bool for_graph = OneIn(capturing_ ? 4 : 20);
    const auto stream = for_graph && capturing_ ? capturing_ : AnyStream();
    Live chunk{&device, {}, Below(std::size_t{1} << (OneIn(3) ? Below(21) : 20 + Below(6)))};
    const bool largest = OneIn(20) && Undisturbed();
    if (largest) chunk.nbytes = std::min(device.allocator->LargestAllocation(), 64 * kMiB);
    const std::uint64_t count = device.allocator->Stats().allocations;
    const bool may_need_surplus = Surplus() > 0 && context_->ReadFreeBytes() < device.capacity();
    const auto refusal = Ask(backing_ == Backing::kRegions || for_graph || may_need_surplus, [&] {
      chunk.allocation = for_graph ? device.allocator->AllocateForGraph(chunk.nbytes, stream)
                                   : device.allocator->Allocate(chunk.nbytes, stream);
    });
    // A graph's chunk is counted before the wait for it, which may fail.
    Expect(device.allocator->Stats().allocations == count + (refusal ? 0 : 1) ||
           (for_graph && failed_));
    if (refusal) {
      const bool fits = Pinned(device) + RoundUp(chunk.nbytes, kGranule) <= device.capacity();
      const bool card = refusal->shortage == Shortage::kCard;
      const bool cap = refusal->shortage == Shortage::kCap;
      Expect(failed_ || cap || (card && crowded_), refusal->text);
      const bool guarded = neighbour_ && device.has_lent && backing_ == Backing::kRegions;
      Expect(!(fits || largest) || failed_ || capturing_ || card || guarded,
             "it fits: " + refusal->text);
      Expect(!card || device.grow || AwaitsItsEnd(device), "no guarantee: " + refusal->text);
      ++tally_[card ? "card ran out" : "cap ran out"];
      return;
    }
    const Range range{chunk.allocation.address, chunk.allocation.address + chunk.nbytes};
    Expect(range.begin % 256 == 0 && (range.begin == 0) == (chunk.nbytes == 0));
    for (const Live& other : live_) {
      Expect(!range.Overlaps({other.allocation.address, other.allocation.address + other.nbytes}));
    }
    if (for_graph) {  // it may be used on any stream, with no ordering
      const auto& other = AnyStream();
      device.allocator->RecordStream(chunk.allocation.chunk, other);
      Use(chunk, other);
      ++tally_["chunks for graphs"];
    } else {
      Use(chunk, stream);
    }
    live_.push_back(chunk);
  }

  void FreeAt(std::size_t index) {
    Live chunk = live_[index];
    live_.erase(live_.begin() + static_cast<std::ptrdiff_t>(index));
    if (const auto stream = chunk.last_stream.lock(); stream && IsOpen(stream)) Use(chunk, stream);
    Allocator& allocator = *chunk.device->allocator;
    Ask(false, [&] {
      if (OneIn(2) || !allocator.TryFree(chunk.allocation.chunk)) {
        allocator.Free(chunk.allocation.chunk);
      }
    });
  }

  // As another thread would. If it waited for the lock, it would wait for good.
  void FreeUnderTheLock() {
    for (int left = 2; left > 0 && !live_.empty(); --left, live_.pop_back()) {
      Allocator& allocator = *live_.back().device->allocator;
      Chunk* chunk = live_.back().allocation.chunk;
      chunk->has_borrowed_uses ? allocator.FreeSoon(chunk) : allocator.Free(chunk);
      ++tally_["frees during a resize"];
    }
  }

  bool IsOpen(const std::shared_ptr<GpuStream>& stream) const {
    return stream != capturing_ && std::ranges::count(streams_, stream) > 0;
  }

  void Free() {
    if (!live_.empty()) FreeAt(Below(live_.size()));
  }

  void UseOnAnotherStream() {
    if (live_.empty()) return;
    Live& chunk = live_[Below(live_.size())];
    const auto& stream = AnyStream();
    const auto refusal =
        Ask(false, [&] { chunk.device->allocator->RecordStream(chunk.allocation.chunk, stream); });
    Expect(!refusal || failed_);
    if (!refusal) Use(chunk, stream);
  }

  // A library reads the chunk on a stream that it never names. It may read anything, but not fault.
  void LendAndSlip() {
    if (live_.empty() || live_.back().nbytes == 0) return;
    const Live& chunk = live_.back();
    chunk.device->allocator->MarkLent(chunk.allocation.chunk);
    chunk.device->has_lent = true;
    GpuStream& stream = neighbour_ ? neighbour_->stream() : *streams_[OneIn(2) ? 0 : kLegacy];
    if (!neighbour_ && held_.insert(stream.handle()).second) host_.sim.hold(stream.handle());
    tally_["slips of a held neighbour"] += neighbour_ ? 1 : 0;
    stream.Download(seen_ + kMostSamples - 1, chunk.allocation.address, 1);
    if (OneIn(2)) FreeAt(live_.size() - 1);
  }

  void Trim() {
    Device& device = devices_[Below(2)];
    const std::size_t before = device.allocator->Stats().reserved_bytes;
    const bool guarded = device.has_lent && (neighbour_ || !held_.empty());
    std::size_t released = 0;
    if (Ask(true, [&] { released = device.allocator->Trim(); })) return Expect(failed_);
    const std::size_t after = device.allocator->Stats().reserved_bytes;
    Expect(before - after == released && (device.grow || released == 0));
    Expect(!device.grow || capturing_ || guarded || after <= Pinned(device),
           "unused pages were kept");
    tally_["trims"] += released > 0 ? 1 : 0;
  }

  void Resize() {
    std::array limits{RandomLimit(), RandomLimit()};
    const std::size_t sum = devices_[0].limit + devices_[1].limit;
    if (OneIn(2) && limits[0] < sum) limits[1] = sum - limits[0];
    const bool fits = Pinned(devices_[0]) <= RoundDown(limits[0], kGranule) &&
                      Pinned(devices_[1]) <= RoundDown(limits[1], kGranule);
    Watch::on_next_page = [this] { FreeUnderTheLock(); };
    const auto refusal = Ask(true, [&] {
      Allocator::SetLimits(
          {{{&*devices_[0].allocator, limits[0]}, {&*devices_[1].allocator, limits[1]}}});
    });
    Watch::on_next_page = nullptr;
    for (int i = 0; i < 2; ++i) {
      devices_[i].highest_limit = std::max(devices_[i].highest_limit, devices_[i].limit);
      if (!refusal) devices_[i].limit = limits[i];
    }
    const bool guarded =
        neighbour_ && backing_ == Backing::kRegions && refusal && refusal->is_conflict;
    Expect(!refusal || !fits || guarded || !Undisturbed(), refusal.value_or(Refusal{}).text);
    ++tally_[refusal ? "refused resizes" : "resizes"];
    tally_["shrinks past a held neighbour"] += neighbour_ && !refusal && Surplus() > 0 ? 1 : 0;
  }

  std::size_t Surplus() const {
    return Census::Get().SumOnGpu(*context_, &Counters::surplus_bytes);
  }

  void HoldOrRelease() {
    CUstream handle = AnyStream()->handle();
    if (held_.insert(handle).second) {
      host_.sim.hold(handle);
    } else if (OneIn(2)) {
      host_.sim.release(held_.extract(handle).value());
    }
  }

  void ReplaceStream() {
    auto& stream = streams_[1 + Below(kOwnStreams - 1)];
    if (stream != capturing_) stream = GpuStream::Create(context_, 0);
  }

  // No allocator call may ruin the capture.
  void BeginOrEndCapture() {
    if (const auto stream = std::exchange(capturing_, nullptr)) {
      EndCapture(host_, *stream);
    } else {
      capturing_ = streams_[1 + Below(kOwnStreams - 1)];
      for (Device& device : devices_) device.allocator->PrepareForCapture(capturing_);
      BeginCapture(host_, *capturing_);
    }
  }

  // Another process takes all but a few MiB.
  void CrowdOrLeaveTheCard() {
    crowded_ = !crowded_;
    Expect(
        host_.sim.set_foreign_bytes(0, crowded_ ? context_->ReadFreeBytes() - Below(8 * kMiB) : 0));
  }

  // A shrink on a full card leaves it less than a page short, until its surplus goes.
  bool AwaitsItsEnd(const Device& device) const {
    const MemoryStats stats = device.allocator->Stats();
    const std::size_t lacking_bytes = device.capacity() - stats.reserved_bytes;
    return stats.surplus_bytes > 0 && lacking_bytes > 0 && lacking_bytes < page_bytes_;
  }

  void CheckAccounts() {
    std::size_t reserved = Surplus() + (neighbour_ ? kGranule : 0);
    Expect(Surplus() <=
               devices_[0].SurplusAllowed(page_bytes_) + devices_[1].SurplusAllowed(page_bytes_),
           "resizing piles up pages");
    for (Device& device : devices_) {
      const MemoryStats stats = device.allocator->Stats();
      Expect(stats.limit_bytes == device.limit && stats.in_use_bytes == InUse(device));
      Expect(stats.reserved_bytes <= device.capacity(), "over the limit");
      std::size_t listed_bytes = 0;
      for (const LiveAllocation& chunk : device.allocator->LiveAllocations()) {
        Expect(std::ranges::any_of(
            live_, [&](const Live& known) { return known.allocation.address == chunk.address; }));
        listed_bytes += chunk.nbytes;
      }
      Expect(listed_bytes == InUse(device));
      Expect(device.grow || stats.reserved_bytes == device.capacity() || AwaitsItsEnd(device),
             "the guarantee is lost");
      reserved += stats.reserved_bytes;
    }
    Expect(reserved == Host::Count(host_.sim.live_handles(), "device_bytes"));
  }

  void Calm() {
    while (!held_.empty()) host_.sim.release(held_.extract(held_.begin()).value());
    if (crowded_) CrowdOrLeaveTheCard();
    if (capturing_) BeginOrEndCapture();
  }

  void Finish() {
    inject_failures_ = false;
    if (crowded_) CrowdOrLeaveTheCard();
    if (capturing_) BeginOrEndCapture();
    while (!live_.empty()) FreeAt(0);
    for (Device& device : devices_) {
      Live whole{&device, {}, device.capacity()};
      const auto& stream = AnyStream();
      const auto refusal =
          Ask(true, [&] { whole.allocation = device.allocator->Allocate(whole.nbytes, stream); });
      if (refusal && neighbour_ && device.has_lent && backing_ == Backing::kRegions) continue;
      Expect(!refusal, "the whole limit: " + refusal.value_or(Refusal{}).text);
      Use(whole, stream);
      live_.push_back(whole);
      LendAndSlip();
      if (!live_.empty()) FreeAt(0);
      Resize();
      CheckAccounts();
      tally_["page moves"] += device.allocator->Stats().remaps;
    }
    Calm();
    host_.sim.drain();
    for (const auto& stream : streams_)
      Expect(stream->IsIdle(), "a stream waits for the neighbour");
    Expect(std::equal(expected_.begin(), expected_.end(), seen_), "wrong data");
    tally_["bytes checked"] += expected_.size();
  }

  const Host& host_;
  const std::shared_ptr<Context> context_;
  const ContextScope scope_;
  std::mt19937_64 random_;
  const Sabotage sabotage_;
  Tally& tally_;
  const Backing backing_;
  const std::size_t page_bytes_;

  std::array<std::shared_ptr<GpuStream>, 5> streams_;
  std::optional<Neighbour> neighbour_;
  std::array<Device, 2> devices_;
  std::vector<Live> live_;
  std::set<CUstream> held_;
  std::shared_ptr<GpuStream> capturing_;
  bool crowded_ = false;
  bool inject_failures_ = false;
  bool failed_ = false;  // a driver call did, in the latest Ask

  unsigned char* seen_ = nullptr;  // pinned
  std::vector<unsigned char> expected_;
};

// Returns what went wrong, if anything.
template <typename Model>
std::string Run(const Host& host, int seed, Sabotage sabotage, Tally& tally) {
  try {
    Model(host, seed, sabotage, tally).Run();
    host.ExpectClean();
    return "";
  } catch (const std::exception& failure) {
    return "seed " + std::to_string(seed) + ": " + failure.what() + host.sim.take_violations();
  }
}

template <typename Model>
void TestTheAllocatorAgreesWith(const Host& host, std::initializer_list<const char*> outcomes) {
  Tally tally;
  for (int seed = 0; seed < kQuickSeeds * host.rounds; ++seed) {
    const std::string failure = Run<Model>(host, seed, Sabotage::kNone, tally);
    Expect(failure.empty(), failure);
  }
  for (const char* outcome : outcomes) {
    std::printf("%12s %s\n", std::to_string(tally[outcome]).c_str(), outcome);
    Expect(tally[outcome] > 0, std::string("no run reached: ") + outcome);
  }
}

// The model needs thousands of seeds to get here.
void TestAGraphFollowsAStreamThatWasOnlyRecorded(const Host& host) {
  const auto context = Context::OfGpu(Watch::LoadDriver(host), 0);
  const ContextScope scope(*context);
  const auto home = GpuStream::Create(context, 0);
  const auto recorded = GpuStream::Create(context, 0);
  Allocator allocator(context, {"device", kGranule, false});
  const Allocation first = allocator.Allocate(kGranule, home);
  host.sim.hold(recorded->handle());
  recorded->Fill(first.address, 1, 1);
  allocator.PrepareForCapture(recorded);
  BeginCapture(host, *recorded);
  allocator.RecordStream(first.chunk, recorded);
  allocator.Free(first.chunk);
  bool held = true;
  const Watch watch(Sabotage::kNone, [&] {
    if (std::exchange(held, false)) host.sim.release(recorded->handle());
  });
  allocator.Free(allocator.AllocateForGraph(kGranule, recorded).chunk);
  EndCapture(host, *recorded);
  const bool waited = !std::exchange(held, false);
  if (!waited) host.sim.release(recorded->handle());
  Expect(waited, "the graph got memory with work on it");
}

// It must fail within the seeds of a quick run, and for the right reason.
template <typename Model = Machine>
void TestARemovedWaitIsNoticed(const Host& host, Sabotage sabotage, const std::string& symptom) {
  Tally tally;
  for (int seed = 0; seed < kQuickSeeds; ++seed) {
    if (Run<Model>(host, seed, sabotage, tally).find(symptom) != std::string::npos) return;
  }
  Expect(false, "a wait was removed, and no run showed: " + symptom);
}

}  // namespace
}  // namespace gpustream::test

int main(int count, char** arguments) {
  using namespace gpustream::test;
  gpustream::SetCleanupHandler([](const char* /*injected*/) noexcept {});
  return Main(count, arguments, [](const Host& host) {
    RefuseNewThreads();
    TestTheAllocatorAgreesWith<Machine>(
        host,
        {"bytes checked", "page moves", "waits on the host", "driver failures", "cap ran out",
         "card ran out", "trims", "resizes", "refused resizes", "chunks for graphs",
         "slips of a held neighbour", "shrinks past a held neighbour", "frees during a resize"});
    TestTheAllocatorAgreesWith<SwappingMachine>(
        host, {"bytes read back", "sleeps", "refused sleeps", "wakes", "refused wakes", "swap-outs",
               "frees while asleep", "chunks kept", "driver failures while swapping", "swap_space",
               "enough room", "swap_wait_s"});
    TestAGraphFollowsAStreamThatWasOnlyRecorded(host);
    TestARemovedWaitIsNoticed(host, Sabotage::kStreamsDoNotWait, "wrong data");
    TestARemovedWaitIsNoticed(host, Sabotage::kEventsAreDone, "still needed by");
    TestARemovedWaitIsNoticed(host, Sabotage::kStreamsAreIdle, "still needed by");
    TestARemovedWaitIsNoticed<SwappingMachine>(host, Sabotage::kEventsAreDone, "still needed by");
    TestARemovedWaitIsNoticed<SwappingMachine>(host, Sabotage::kStreamsAreIdle, "still needed by");
  });
}
