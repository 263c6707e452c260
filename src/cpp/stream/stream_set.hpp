// A virtual device's streams, so that its work can be waited for as a whole.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "stream/stream.hpp"

namespace gpustream {

class StreamSet : public std::enable_shared_from_this<StreamSet> {
 public:
  // Profilers show its streams under `name`.
  explicit StreamSet(std::shared_ptr<Context> context, std::string name = "gpustream") noexcept
      : context_(std::move(context)), name_(std::move(name)) {}
  StreamSet(const StreamSet&) = delete;
  StreamSet& operator=(const StreamSet&) = delete;
  ~StreamSet();

  const std::shared_ptr<Context>& context() const noexcept { return context_; }

  // The set does not keep the stream alive, but it does remember the work that the stream leaves.
  std::shared_ptr<GpuStream> Create(int priority);
  void KeepLeftover(GpuStream& stream);

  bool IsIdle();
  // Events after all the work that is queued now.
  std::vector<std::shared_ptr<GpuEvent>> RecordEnds();
  void Synchronize(Deadline deadline = kNever);

 private:
  struct Members {
    std::vector<std::shared_ptr<GpuStream>> streams;
    std::vector<std::shared_ptr<GpuEvent>> leftovers;
  };

  Members Snapshot();

  std::shared_ptr<Context> context_;
  std::string name_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<GpuEvent>> leftovers_;
};

}  // namespace gpustream
