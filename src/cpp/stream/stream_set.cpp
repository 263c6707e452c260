#include "stream/stream_set.hpp"

#include <algorithm>
#include <utility>

#include "stream/profiler.hpp"
#include "stream/registry.hpp"

namespace gpustream {
namespace {

std::shared_ptr<GpuEvent> RecordEnd(GpuStream& stream) {
  auto end = std::make_shared<GpuEvent>(stream.context());
  stream.Record(*end);
  return end;
}

}  // namespace

StreamSet::~StreamSet() {
  if (!InForkedChild()) StreamRegistry::Get().Disband(*this);
}

std::shared_ptr<GpuStream> StreamSet::Create(int priority) {
  std::shared_ptr<GpuStream> stream = GpuStream::Create(context_, priority, this);
  NameForProfilers(stream->handle(), name_);
  return stream;
}

bool StreamSet::IsIdle() {
  const Members members = Snapshot();
  return std::ranges::none_of(members.streams, &GpuStream::HasQueuedWork) &&
         std::ranges::all_of(members.leftovers, &GpuEvent::IsDone);
}

std::vector<std::shared_ptr<GpuEvent>> StreamSet::RecordEnds() {
  Members members = Snapshot();
  for (const auto& stream : members.streams) {
    if (stream->HasQueuedWork()) members.leftovers.push_back(RecordEnd(*stream));
  }
  return std::move(members.leftovers);
}

void StreamSet::Synchronize(Deadline deadline) {
  for (const auto& end : RecordEnds()) end->Synchronize(deadline);
}

StreamSet::Members StreamSet::Snapshot() {
  // In this order, so that a stream that is destroyed meanwhile is seen as one or the other.
  Members members{StreamRegistry::Get().MembersOf(*this), {}};
  const std::lock_guard lock(mutex_);
  while (!leftovers_.empty() && leftovers_.front()->IsDone()) leftovers_.pop_front();
  members.leftovers.assign(leftovers_.begin(), leftovers_.end());
  return members;
}

void StreamSet::KeepLeftover(GpuStream& stream) {
  std::shared_ptr<GpuEvent> end = RecordEnd(stream);
  const std::lock_guard lock(mutex_);
  leftovers_.push_back(std::move(end));
  // Two are looked at for each that is added, in rotation. That keeps the cost of a close constant,
  // and the finished ones from piling up behind one that never finishes.
  for (int looks = 0; looks < 2 && leftovers_.size() > 1; ++looks) {
    if (!leftovers_.front()->IsDone()) leftovers_.push_back(leftovers_.front());
    leftovers_.pop_front();
  }
}

}  // namespace gpustream
