#include "sim/host.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstring>

namespace gpustream::sim {
namespace {

constexpr std::size_t kMostGpus = 64;
constexpr int kMostSms = 1 << 16;
constexpr std::size_t kMostViolations = 1000;

bool IsPossible(const GpustreamSimGpu& gpu) {
  return gpu.name != nullptr && gpu.free_bytes <= gpu.total_bytes && gpu.sm_count > 0 &&
         gpu.sm_count <= kMostSms && gpu.greatest_priority <= gpu.least_priority;
}

}  // namespace

Host& TheHost() {
  static Host* const host = [] {
    pthread_atfork([] { TheHost().mutex.lock(); }, [] { TheHost().mutex.unlock(); },
                   [] {
                     TheHost().forked = TheHost().initialized;
                     TheHost().mutex.unlock();
                   });
    return new Host;
  }();
  return *host;
}

std::uint64_t NewHandle() {
  static std::uint64_t last = 0x51'0000'0000;
  return last += 16;
}

bool Host::Configure(std::span<const GpustreamSimGpu> descriptions) {
  if (initialized || descriptions.size() > kMostGpus) return false;
  if (!std::ranges::all_of(descriptions, IsPossible)) return false;
  gpus.clear();
  for (const GpustreamSimGpu& description : descriptions) {
    Gpu& gpu = gpus.emplace_back();
    gpu.description = description;
    gpu.description.name = nullptr;  // the caller's, and soon gone
    gpu.name = std::string(description.name) + " (simulated)";
    gpu.ordinal = static_cast<int>(gpus.size()) - 1;
    gpu.hardware.free_slots = gpu.SlotsOf(gpu.AllSms());
    auto& uuid = gpu.description.uuid;
    if (std::ranges::all_of(uuid, [](unsigned char byte) { return byte == 0; })) {
      std::memcpy(uuid, "simulated gpu  ", sizeof uuid);
      uuid[15] = static_cast<unsigned char>(gpu.ordinal);
    }
  }
  configured = true;
  return true;
}

Gpu& Host::GpuAt(CUdevice ordinal) {
  if (ordinal < 0 || std::cmp_greater_equal(ordinal, gpus.size())) {
    Refuse(CUDA_ERROR_INVALID_DEVICE);
  }
  return gpus[ordinal];
}

Thread& Host::ThisThread() {
  // Only a pointer is thread-local: an object would be destroyed before the last calls at exit.
  thread_local Thread* thread = nullptr;
  struct ForgetAtThreadEnd {
    std::size_t serial;

    ~ForgetAtThreadEnd() {
      const std::lock_guard lock(TheHost().mutex);
      if (!thread->contexts.empty()) return;
      TheHost().threads.erase(serial);
      thread = nullptr;
    }
  };
  if (thread == nullptr) {
    static std::size_t serial = 0;
    thread = &threads[++serial];
    thread_local const ForgetAtThreadEnd forget{serial};
  }
  return *thread;
}

void Host::Report(const std::string& violation) {
  if (violations.size() < kMostViolations) {
    violations.push_back(ThisThread().call + (": " + violation));
  }
}

void Host::SetStickyError(CUresult code) {
  sticky_error = code;
  if (code != CUDA_SUCCESS) scheduler.Drop(nullptr);
  changed.notify_all();
}

}  // namespace gpustream::sim
