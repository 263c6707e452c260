#pragma once

#include <memory>

#include "stream/stream.hpp"

namespace gpustream {

// The one reference to a stream that all allocators share. With one each, none of them could tell
// when the stream's users have let go of it.
class StreamHold {
 public:
  static std::shared_ptr<const StreamHold> Of(const std::shared_ptr<GpuStream>& stream);

  StreamHold(const StreamHold&) = delete;
  StreamHold& operator=(const StreamHold&) = delete;
  ~StreamHold();

  const std::shared_ptr<GpuStream>& stream() const noexcept { return stream_; }
  // Whether nobody can queue work on the stream any more.
  bool IsAbandoned() const noexcept { return !stream_->is_borrowed() && stream_.use_count() == 1; }

 private:
  explicit StreamHold(std::shared_ptr<GpuStream> stream) noexcept : stream_(std::move(stream)) {}

  const std::shared_ptr<GpuStream> stream_;
};

}  // namespace gpustream
