// Between the entry points and the scheduler: default streams, graph capture and waiting.
#include <algorithm>
#include <chrono>

#include "sim/host.hpp"

namespace gpustream::sim {
namespace {

// A test that blocks on work which it holds itself should fail, and not hang.
constexpr std::chrono::seconds kLongestWait{10};

std::shared_ptr<Stream> NewStream(const std::shared_ptr<Context>& context, unsigned flags) {
  auto stream = std::make_shared<Stream>();
  stream->context = context;
  stream->flags = flags;
  stream->hardware = &context->gpu->hardware;
  stream->allowed_slots = context->gpu->SlotsOf(context->sms);
  if ((flags & CU_STREAM_NON_BLOCKING) == 0) {
    std::erase_if(context->blocking_streams, [](const auto& other) { return other.expired(); });
    context->blocking_streams.push_back(stream);
  }
  return stream;
}

}  // namespace

CUstream Host::CreateStream(const std::shared_ptr<Context>& context, unsigned flags, int priority) {
  Require((flags & ~CU_STREAM_NON_BLOCKING) == 0, "unknown stream flags");
  const GpustreamSimGpu& gpu = context->gpu->description;
  const auto stream = NewStream(context, flags);
  stream->priority = std::clamp(priority, gpu.greatest_priority, gpu.least_priority);
  stream->handle = streams.Add(stream);
  return AsPointer<CUstream>(stream->handle);
}

std::shared_ptr<Stream> Host::StreamAt(CUstream handle) {
  if (handle == nullptr) handle = CU_STREAM_LEGACY;
  if (handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    auto stream = streams.Get(AsNumber(handle));
    CheckAlive(*stream->context);
    return stream;
  }
  const auto context = CurrentContext();
  auto& stream = context->default_streams[handle == CU_STREAM_LEGACY ? nullptr : &ThisThread()];
  if (!stream) {
    stream = NewStream(context, CU_STREAM_DEFAULT);
    stream->handle = AsNumber(handle);
  }
  return stream;
}

std::vector<Ticket> Host::Predecessors(const Stream& stream) {
  std::vector<Ticket> tickets{stream.last};
  if ((stream.flags & CU_STREAM_NON_BLOCKING) != 0) return tickets;
  for (const auto& blocking : stream.context->blocking_streams) {
    const auto other = blocking.lock();
    if (!other || other->IsLegacy() == stream.IsLegacy()) continue;
    if (IsOpen(other->capture)) {
      other->capture->status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
      Misuse(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
             "the legacy stream was used while a blocking stream is capturing");
    }
    tickets.push_back(other->last);
  }
  return tickets;
}

Ticket Host::Enqueue(const std::shared_ptr<Stream>& stream, Operation operation) {
  operation.call = ThisThread().call;
  if (IsOpen(stream->capture)) {
    Capture& capture = *stream->capture;
    if (capture.status != CU_STREAM_CAPTURE_STATUS_ACTIVE) {
      Refuse(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    }
    if (operation.engine || operation.thread_groups > 0) {
      graphs.Get(capture.graph)->work.push_back(std::move(operation));
      stream->behind[stream->handle] = ++capture.captured[stream->handle];
    }
    return nullptr;
  }
  for (Ticket& ticket : Predecessors(*stream)) operation.after.push_back(std::move(ticket));
  return scheduler.Enqueue(stream, std::move(operation));
}

CUresult Host::Poll(const std::vector<Ticket>& tickets) {
  const auto done = [&] { return std::ranges::all_of(tickets, IsDone); };
  if (done()) return CUDA_SUCCESS;
  if (!scheduler.manual()) scheduler.RunUntil(done);
  return CUDA_ERROR_NOT_READY;
}

void Host::WaitFor(const std::vector<Ticket>& tickets) {
  const auto done = [&] { return std::ranges::all_of(tickets, IsDone); };
  const auto limit = RealClock::now() + kLongestWait;
  while (!scheduler.RunUntil(done)) {
    const auto due = scheduler.NextDue();
    if (!due && RealClock::now() >= limit) {
      Misuse(CUDA_ERROR_TIMEOUT, "blocked for 10 s on work that is held");
    }
    changed.wait_until(mutex, due.value_or(limit));
  }
  if (sticky_error != CUDA_SUCCESS) Refuse(sticky_error);
}

void Host::CheckUnused(Range range) {
  for (const auto& queue : scheduler.busy_queues()) {
    for (const Operation& operation : queue->operations) {
      const auto overlaps = [&](const Range& touched) { return touched.Overlaps(range); };
      if (std::ranges::none_of(operation.touches, overlaps)) continue;
      Report("the memory at " + Hex(range.address) + " is still needed by a " + operation.call +
             " queued on stream " + Hex(queue->handle));
      ThisThread().doomed = CUDA_ERROR_ILLEGAL_ADDRESS;
      return SetStickyError(CUDA_ERROR_ILLEGAL_ADDRESS);
    }
  }
}

void Host::CheckNoCaptureForbids() {
  const Thread& thread = ThisThread();
  if (thread.capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  bool forbidden = false;
  for (const auto& capture : captures) {
    if (capture->thread == &thread ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                                   : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                         thread.capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
      capture->status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
      forbidden = true;
    }
  }
  if (forbidden) {
    Misuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
           "this call is unsafe during a graph capture, which it has ruined");
  }
}

}  // namespace gpustream::sim
