// Many threads on two allocators. Under ThreadSanitizer, this also tests the locking.
#include <array>
#include <atomic>
#include <deque>
#include <future>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "check.hpp"
#include "memory/allocator.hpp"
#include "memory/swap/swapper.hpp"
#include "stream/wait.hpp"

namespace gpustream::test {
namespace {

constexpr std::size_t kMiB = 1 << 20;
constexpr int kThreads = 8;

// Allocates, fills, checks and frees at random, always close to the limit.
void Churn(const std::shared_ptr<Context>& context, std::array<Allocator, 2>& allocators, int seed,
           int steps, std::atomic<int>& refusals, bool lends = false) {
  struct Live {
    Allocator& allocator;
    std::shared_ptr<GpuStream> stream;
    Allocation allocation;
    std::size_t nbytes;
    unsigned char tag;

    ~Live() { allocator.Free(allocation.chunk); }
  };
  std::mt19937_64 random(seed);
  std::deque<Live> live;
  auto stream = GpuStream::Create(context, 0);
  for (int step = 0; step < steps; ++step) {
    Allocator& allocator = allocators[random() % 2];
    if (random() % 50 == 0) stream = GpuStream::Create(context, 0);
    if (random() % 50 == 0) allocator.Trim();
    try {
      const std::size_t nbytes = 1 + random() % (random() % 2 == 0 ? 8 * kMiB : 4096);
      const auto tag = static_cast<unsigned char>(random());
      live.emplace_back(allocator, stream, allocator.Allocate(nbytes, stream), nbytes, tag);
      if (lends) allocator.MarkLent(live.back().allocation.chunk);
      stream->Fill(live.back().allocation.address, tag, nbytes);
    } catch (const OutOfMemoryError&) {
      ++refusals;
    } catch (const ClosedError&) {
      return;
    }
    for (; live.size() > random() % 6; live.pop_front()) {
      const Live& chunk = live.front();
      chunk.allocator.RecordStream(chunk.allocation.chunk, stream);
      stream->Wait(*chunk.stream);
      if (random() % 2 == 0) {  // left queued under the free
        stream->Fill(chunk.allocation.address, ~chunk.tag, chunk.nbytes);
        continue;
      }
      unsigned char seen = 0;
      stream->Download(&seen, chunk.allocation.address + random() % chunk.nbytes, 1);
      stream->Synchronize();
      Expect(seen == chunk.tag, "wrong data");
    }
  }
}

// Both the allocators' figures and the driver's own count are watched all the while.
void TestTheLimitHolds(const Host& host, Backing backing, bool resize) {
  constexpr std::size_t kSum = 64 * kMiB;
  const auto context = Context::OfGpu(host.driver, 0);
  std::array<Allocator, 2> allocators{Allocator(context, {"fixed", kSum / 2, false, backing}),
                                      Allocator(context, {"growing", kSum / 2, true, backing})};
  // The card has no more than the sum, so one device can only gain what the other gives up.
  if (resize) Expect(host.sim.set_foreign_bytes(0, context->ReadFreeBytes() - kSum / 2));
  std::atomic<int> refusals = 0;
  std::vector<std::future<void>> threads;
  threads.reserve(kThreads);
  for (int seed = 0; seed < kThreads; ++seed) {
    threads.push_back(std::async(std::launch::async, [&, seed] {
      Churn(context, allocators, seed, 150 * host.rounds, refusals);
    }));
  }
  std::mt19937_64 random(host.rounds);
  std::size_t fixed_limit = kSum / 2;
  for (auto& thread : threads) {
    while (thread.wait_for(std::chrono::microseconds(200)) != std::future_status::ready) {
      Expect(Host::Count(host.sim.live_handles(), "device_bytes") <= kSum);
      const std::size_t limit = 2 * kMiB * (8 + random() % 17);
      try {
        if (resize) {
          Allocator::SetLimits({{{&allocators[0], limit}, {&allocators[1], kSum - limit}}});
          fixed_limit = limit;
        }
      } catch (const ConfigError&) {  // NOLINT(bugprone-empty-catch): too much is in use
      }
      Expect(allocators[0].Stats().reserved_bytes == fixed_limit, "the guarantee is lost");
      Expect(allocators[1].Stats().reserved_bytes <= kSum - fixed_limit);
    }
    thread.get();
  }
  Expect(refusals > 0, "the limit was never reached");
  for (Allocator& allocator : allocators) {
    const MemoryStats stats = allocator.Stats();
    Expect(stats.in_use_bytes == 0 && (resize || stats.peak_reserved_bytes <= kSum / 2));
    allocator.Free(allocator.Allocate(stats.limit_bytes, GpuStream::Create(context, 0)).chunk);
  }
  host.sim.set_foreign_bytes(0, 0);
}

// Lent chunks are freed during resizes, while a neighbour's work stops and starts. So pages become
// surplus, come back, and are released by the background thread, all beside allocations.
void TestSurplusGoesInTheBackground(const Host& host) {
  constexpr std::size_t kSum = 128 * kMiB;
  const auto context = Context::OfGpu(host.driver, 0);
  const auto device_bytes = [&] { return Host::Count(host.sim.live_handles(), "device_bytes"); };
  Allocator neighbour(context, {"neighbour", 2 * kMiB, false});
  const auto slow = GpuStream::Create(context, 0);
  const Allocation job = neighbour.Allocate(1, slow);
  const auto while_held = [&](const auto& step) {
    host.sim.hold(slow->handle());
    slow->Fill(job.address, 1, 1);
    step();
    host.sim.release(slow->handle());
  };
  for (int round = 0; round < 4 * host.rounds; ++round) {
    std::unique_ptr<std::array<Allocator, 2>> allocators(
        new std::array<Allocator, 2>{Allocator(context, {"fixed", kSum / 2, false}),
                                     Allocator(context, {"growing", kSum / 2, true})});
    std::atomic<int> refusals = 0;
    std::vector<std::future<void>> threads;
    for (int seed = 3 * round; threads.size() < 3; ++seed) {
      threads.push_back(std::async(std::launch::async, [&, seed] {
        Churn(context, *allocators, seed, 200, refusals, true);
      }));
    }
    std::mt19937_64 random(round);
    const auto resize = [&] {
      const std::size_t limit = 2 * kMiB * (8 + random() % 49);
      Allocator& fixed = (*allocators)[0];
      Throws<ConfigError>([&] {  // too much may be in use
        Allocator::SetLimits({{{&fixed, limit}, {&(*allocators)[1], kSum - limit}}});
        Expect(fixed.Stats().reserved_bytes == limit, "the guarantee is lost");
      });
    };
    for (auto& thread : threads) {
      const auto pause = [&] { return std::chrono::microseconds(random() % 4000); };
      while (thread.wait_for(pause()) != std::future_status::ready) while_held(resize);
      thread.get();
    }
    Allocator& fixed = (*allocators)[0];
    Allocator::SetLimits({{{&fixed, kSum}}});
    const Allocation whole = fixed.Allocate(kSum, GpuStream::Create(context, 0));
    fixed.MarkLent(whole.chunk);
    fixed.Free(whole.chunk);
    while_held([&] {
      Allocator::SetLimits({{{&fixed, 2 * kMiB}}});
      Expect(fixed.Stats().surplus_bytes >= kSum - 2 * kMiB);
      if (round % 2 == 1) allocators.reset();  // which leaves orphans
    });
    const Deadline within_a_minute = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    WaitUntil([&] { return !allocators || fixed.Stats().surplus_bytes == 0; }, within_a_minute);
    allocators.reset();
    WaitUntil([&] { return device_bytes() == 2 * kMiB; }, within_a_minute);
  }
  neighbour.Free(job.chunk);
}

void TestCloseRacesUse(const Host& host, int seed) {
  const auto context = Context::OfGpu(host.driver, 0);
  std::array<Allocator, 2> allocators{Allocator(context, {"fixed", 32 * kMiB, false}),
                                      Allocator(context, {"growing", 32 * kMiB, true})};
  std::atomic<int> refusals = 0;
  std::vector<std::future<void>> threads(4);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async,
                        [&, seed] { Churn(context, allocators, seed, 1000, refusals); });
    ++seed;
  }
  while (allocators[0].Stats().allocations < 20) std::this_thread::yield();
  for (Allocator& allocator : allocators) allocator.Close();
  for (auto& thread : threads) thread.get();
  for (Allocator& allocator : allocators) allocator.Trim();
  Expect(Host::Count(host.sim.live_handles(), "device_bytes") == 0);
}

// Each request checks its model, writes it anew and takes a temporary. Another thread puts models
// to sleep and trims them, and a device that has weights comes and goes.
void TestModelsTakeTurns(const Host& host) {
  constexpr std::size_t kWeights = 6 * kMiB;
  const auto context = Context::OfGpu(host.driver, 0);
  const auto swapper = std::make_shared<Swapper>(
      context, std::make_shared<SwapSpace>(context, 1024 * kMiB), std::chrono::seconds(60));
  Expect(host.sim.set_foreign_bytes(0, context->ReadFreeBytes() - 16 * kMiB));
  const auto open = [&](int rank) {
    auto device = std::make_unique<Allocator>(context, AllocatorOptions{.name = "model",
                                                                        .limit_bytes = 16 * kMiB,
                                                                        .grow = true,
                                                                        .swapper = swapper,
                                                                        .rank = rank});
    device->EnableSwapping();
    return device;
  };
  // The least urgent of several blocks that wait for each other's room is refused.
  const auto allocate = [](Allocator& device, std::size_t nbytes, const auto& stream,
                           bool swappable) {
    for (;;) {
      try {
        Hold hold = device.Wake(GivesWay::kToWaitersToo);
        return std::pair(device.Allocate(nbytes, stream, {swappable}), std::move(hold));
      } catch (const DeviceOutOfMemory& error) {
        Expect(std::string(error.what()).find("themselves") != std::string::npos, error.what());
      }
    }
  };
  const auto serve = [&](Allocator& device, int requests) {
    const auto stream = GpuStream::Create(context, 0);
    const Allocation weights = allocate(device, kWeights, stream, true).first;
    for (int i = 0; i < requests; ++i) {
      const auto [temporary, hold] = allocate(device, kMiB, stream, false);
      unsigned char seen = 0;
      stream->Download(&seen, weights.address + kWeights / requests * i, 1);
      stream->Synchronize();
      Expect(i == 0 || seen == static_cast<unsigned char>(i - 1), "wrong data");
      stream->Fill(weights.address, i, kWeights);
      device.Free(temporary.chunk);
    }
    device.Free(weights.chunk);
  };
  const std::array devices{open(-1), open(0), open(0), open(1)};
  std::vector<std::future<void>> threads;
  threads.reserve(devices.size());
  for (const auto& device : devices) {
    threads.push_back(std::async(std::launch::async, [&] { serve(*device, 40 * host.rounds); }));
  }
  std::mt19937_64 random(host.rounds);
  for (auto& thread : threads) {
    while (thread.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
      devices[random() % devices.size()]->Sleep();
      devices[random() % devices.size()]->Trim();
      serve(*open(0), 2);
    }
    thread.get();
  }
  host.sim.set_foreign_bytes(0, 0);
}

}  // namespace
}  // namespace gpustream::test

int main(int count, char** arguments) {
  using namespace gpustream;
  using namespace gpustream::test;
  return Main(count, arguments, [](const Host& host) {
    for (const Backing backing : {Backing::kVirtualMemory, Backing::kRegions}) {
      TestTheLimitHolds(host, backing, false);
    }
    TestTheLimitHolds(host, Backing::kVirtualMemory, true);
    TestSurplusGoesInTheBackground(host);
    TestModelsTakeTurns(host);
    for (int round = 0; round < 3 * host.rounds; ++round) TestCloseRacesUse(host, 4 * round);
  });
}
