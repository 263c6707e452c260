#include "stream/releases.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "stream/wait.hpp"

namespace gpustream {
namespace {

struct ReleaseJob {
  GpuKey gpu;
  std::function<void()> release;
  std::exception_ptr failure = nullptr;
  std::atomic<bool> done = false;

  void ReportFailure() const noexcept {
    if (failure) CleanUp([this] { std::rethrow_exception(failure); });
  }
};

// The jobs that nobody waits for.
class LeftRunning {
 public:
  static LeftRunning& Get() {
    RefuseInForkedChild();
    static LeftRunning& jobs = *new LeftRunning;  // their threads outlive static destructors
    return jobs;
  }

  bool HasAny(GpuKey gpu) {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(jobs_, [&](const auto& job) { return job->gpu == gpu; });
  }

  void Add(const std::shared_ptr<ReleaseJob>& job) {
    const std::lock_guard lock(mutex_);
    if (job->done) return job->ReportFailure();
    jobs_.push_back(job);
  }

  void Finish(const std::shared_ptr<ReleaseJob>& job) {
    const std::lock_guard lock(mutex_);
    job->done = true;
    if (std::erase(jobs_, job) > 0) job->ReportFailure();
  }

 private:
  std::mutex mutex_;
  std::vector<std::shared_ptr<ReleaseJob>> jobs_;
};

std::shared_ptr<ReleaseJob> StartJob(GpuKey gpu, std::function<void()> release) {
  auto job = std::make_shared<ReleaseJob>();
  job->gpu = gpu;
  job->release.swap(release);
  const auto run = [job, &left_running = LeftRunning::Get()] {
    try {
      job->release();
    } catch (...) {
      job->failure = std::current_exception();
    }
    job->release = nullptr;
    left_running.Finish(job);
  };
  try {
    std::thread(run).detach();
  } catch (const std::system_error&) {  // the process may have no more threads
    const InterruptScope uninterruptible(nullptr);
    run();
  }
  return job;
}

}  // namespace

void RunRelease(GpuKey gpu, std::function<void()> release) {
  if (LeftRunning::Get().HasAny(gpu)) return LeaveRunning(gpu, std::move(release));
  const std::shared_ptr<ReleaseJob> job = StartJob(gpu, std::move(release));
  try {
    WaitUntil([&] { return job->done.load(); });
  } catch (const std::exception&) {
    LeftRunning::Get().Add(job);
    throw;
  }
  if (job->failure) std::rethrow_exception(std::exchange(job->failure, nullptr));
}

void LeaveRunning(GpuKey gpu, std::function<void()> release) {
  LeftRunning::Get().Add(StartJob(gpu, std::move(release)));
}

void WaitForReleases(GpuKey gpu) {
  WaitUntil([&] { return !LeftRunning::Get().HasAny(gpu); });
}

}  // namespace gpustream
