#include "stream/releases.hpp"

#include <algorithm>
#include <condition_variable>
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
  bool done = false;  // under ReleaseJobs's lock

  void ReportFailure() const noexcept {
    if (failure) CleanUp([this] { std::rethrow_exception(failure); });
  }
};

// Knows when a job is done, and holds those that are left running.
class ReleaseJobs {
 public:
  static ReleaseJobs& Get() {
    RefuseInForkedChild();
    static ReleaseJobs& jobs = *new ReleaseJobs;  // their threads outlive static destructors
    return jobs;
  }

  bool IsAnyLeftOn(GpuKey gpu) {
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(jobs_, [&](const auto& job) { return job->gpu == gpu; });
  }

  void Leave(const std::shared_ptr<ReleaseJob>& job) {
    const std::lock_guard lock(mutex_);
    if (job->done) return job->ReportFailure();
    jobs_.push_back(job);
  }

  void Finish(const std::shared_ptr<ReleaseJob>& job) {
    const std::lock_guard lock(mutex_);
    job->done = true;
    if (std::erase(jobs_, job) > 0) job->ReportFailure();
    finished_.notify_all();
  }

  bool WaitBrieflyFor(const ReleaseJob& job) {
    std::unique_lock lock(mutex_);
    return finished_.wait_for(lock, kInterruptPeriod, [&] { return job.done; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable finished_;
  std::vector<std::shared_ptr<ReleaseJob>> jobs_;
};

std::shared_ptr<ReleaseJob> StartJob(GpuKey gpu, std::function<void()> release) {
  auto job = std::make_shared<ReleaseJob>();
  job->gpu = gpu;
  job->release.swap(release);
  const auto run = [job, &jobs = ReleaseJobs::Get()] {
    try {
      job->release();
    } catch (...) {
      job->failure = std::current_exception();
    }
    job->release = nullptr;
    jobs.Finish(job);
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
  if (ReleaseJobs::Get().IsAnyLeftOn(gpu)) return LeaveRunning(gpu, std::move(release));
  const std::shared_ptr<ReleaseJob> job = StartJob(gpu, std::move(release));
  try {
    while (!ReleaseJobs::Get().WaitBrieflyFor(*job)) CheckInterrupt();
  } catch (const std::exception&) {
    ReleaseJobs::Get().Leave(job);
    throw;
  }
  if (job->failure) std::rethrow_exception(std::exchange(job->failure, nullptr));
}

void LeaveRunning(GpuKey gpu, std::function<void()> release) {
  ReleaseJobs::Get().Leave(StartJob(gpu, std::move(release)));
}

void WaitForReleases(GpuKey gpu) {
  WaitUntil([&] { return !ReleaseJobs::Get().IsAnyLeftOn(gpu); });
}

}  // namespace gpustream
