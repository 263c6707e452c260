// The test program as a driver of its own, between the core and the simulator. It sees when the
// allocator waits on the host, and can take its waits away. Include it in one file of a program.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "check.hpp"

namespace gpustream::test {

enum class Sabotage : std::uint8_t { kNone, kStreamsDoNotWait, kEventsAreDone, kStreamsAreIdle };

// While one lives, driver calls are taken to be the allocator's. For one thread only.
class Watch {
 public:
  // `on_stall` runs when the caller keeps polling work that does not finish.
  Watch(Sabotage sabotage, std::function<void()> on_stall)
      : sabotage_(sabotage), on_stall_(std::move(on_stall)) {
    current_ = this;
  }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { current_ = nullptr; }

  // Runs inside the next call that makes a page, so under the heap's lock.
  static inline std::function<void()> on_next_page;

  static const Driver& LoadDriver(const Host& host) {
    host_ = &host;
    return Driver::Load("");  // to dlopen, the program itself
  }

  static CUresult LookUp(const std::string& name, void** function, int version) {
    *function = host_->Find<void*>(name.c_str(), version);
    if (name == "cuStreamWaitEvent") *function = reinterpret_cast<void*>(StreamWaitEvent);
    if (name == "cuEventQuery") *function = reinterpret_cast<void*>(EventQuery);
    if (name == "cuStreamQuery") *function = reinterpret_cast<void*>(StreamQuery);
    if (name == "cuMemCreate") *function = reinterpret_cast<void*>(MemCreate);
    return CUDA_SUCCESS;
  }

 private:
  static constexpr int kPollsInAStall = 100;

  static bool Has(Sabotage sabotage) {
    return current_ != nullptr && current_->sabotage_ == sabotage;
  }

  static CUresult StreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    if (Has(Sabotage::kStreamsDoNotWait)) return CUDA_SUCCESS;
    return host_->driver.StreamWaitEvent.Try(stream, event, flags);
  }

  static CUresult MemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                            const CUmemAllocationProp* properties, unsigned long long flags) {
    if (const auto step = std::exchange(on_next_page, nullptr)) step();
    return host_->driver.MemCreate.Try(handle, size, properties, flags);
  }

  static CUresult StreamQuery(CUstream stream) {
    return Has(Sabotage::kStreamsAreIdle) ? CUDA_SUCCESS : host_->driver.StreamQuery.Try(stream);
  }

  static CUresult EventQuery(CUevent event) {
    if (Has(Sabotage::kEventsAreDone)) return CUDA_SUCCESS;
    const CUresult result = host_->driver.EventQuery.Try(event);
    if (result == CUDA_ERROR_NOT_READY && current_ != nullptr &&
        ++current_->polls_ % kPollsInAStall == 0) {
      current_->on_stall_();
    }
    return result;
  }

  static inline const Host* host_ = nullptr;
  static inline Watch* current_ = nullptr;
  Sabotage sabotage_;
  std::function<void()> on_stall_;
  int polls_ = 0;
};

}  // namespace gpustream::test

// NOLINTBEGIN(misc-definitions-in-headers, readability-inconsistent-declaration-parameter-name)
extern "C" [[gnu::visibility("default")]] CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

extern "C" [[gnu::visibility("default")]] CUresult cuGetProcAddress_v2(
    const char* name, void** function, int version, cuuint64_t /*flags*/,
    CUdriverProcAddressQueryResult* /*status*/) {
  return gpustream::test::Watch::LookUp(name, function, version);
}
// NOLINTEND(misc-definitions-in-headers, readability-inconsistent-declaration-parameter-name)
