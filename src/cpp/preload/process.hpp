// All that this library knows of the process that it is in.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

#include "preload/account.hpp"
#include "preload/allocations.hpp"
#include "preload/pacing.hpp"
#include "preload/pools.hpp"

namespace gpustream::preload {

class Process {
 public:
  // Whether it was started with a job's variable. If not, every call goes straight to the driver.
  static bool IsInJob();

  // Null outside a job. It is never destroyed, since programs free memory as they exit. A forked
  // child gets a new one: its parent's memory is not its own, and its parent's locks may be held.
  static Process* Current() {
    Process* process = current_.load(std::memory_order_acquire);
    return process != nullptr ? process : Make();
  }
  static void ForgetInChild();

  CUresult ReportMemory(Call call, std::size_t* free_bytes, std::size_t* total_bytes);
  CUresult ReportTotal(Call call, std::size_t* total_bytes, CUdevice device);
  CUresult DestroyStream(Call call, CUstream stream);
  CUresult DestroyContext(Call call, CUcontext context);
  CUresult ResetPrimaryContext(Call call, CUdevice device);
  CUresult ReleasePrimaryContext(Call call, CUdevice device);

  Account account{[this](const std::string& question) { return Answer(question); },
                  StopThreadsAtExit};
  Allocations allocations{account};
  Pools pools{account};
  Pacing pacing{account};

 private:
  static Process* Make();
  // It is called once the driver has started, so that it comes before the driver's own end.
  static void StopThreadsAtExit();
  std::string Answer(const std::string& question);

  static inline constinit std::atomic<Process*> current_ = nullptr;
  std::timed_mutex answering_;
  bool is_exiting_ = false;
};

}  // namespace gpustream::preload
