// Graph capture: its beginning, its end and what can be asked meanwhile.
#include <algorithm>

#include "sim/api/api.hpp"

namespace gpustream::sim {

CUresult ThreadExchangeStreamCaptureMode_v10010(CUstreamCaptureMode* mode) {
  Require(Deref(mode) <= CU_STREAM_CAPTURE_MODE_RELAXED, "unknown capture mode");
  Thread& thread = TheHost().ThisThread();
  // Going back to a stricter mode is a release, which takes effect even when it is made to fail.
  if (thread.doomed == CUDA_SUCCESS || *mode != CU_STREAM_CAPTURE_MODE_RELAXED) {
    std::swap(*mode, thread.capture_mode);
  }
  return CUDA_SUCCESS;
}

CUresult StreamBeginCapture_v10010(CUstream handle, CUstreamCaptureMode mode) {
  Host& host = TheHost();
  const auto stream = host.StreamAt(handle);
  Require(mode <= CU_STREAM_CAPTURE_MODE_RELAXED, "unknown capture mode");
  if (stream->IsLegacy()) {
    Misuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the legacy stream cannot capture");
  }
  if (IsOpen(stream->capture)) Misuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
  stream->capture = std::make_shared<Capture>(Capture{&host.ThisThread(), mode, stream->handle,
                                                      host.graphs.Add(std::make_shared<Graph>())});
  stream->behind.clear();
  host.captures.push_back(stream->capture);
  return CUDA_SUCCESS;
}

CUresult StreamEndCapture_v10000(CUstream handle, CUgraph* graph) {
  Host& host = TheHost();
  const auto stream = host.StreamAt(handle);
  const auto capture = stream->capture;
  Deref(graph) = nullptr;
  if (!IsOpen(capture)) Misuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  if (capture->origin != stream->handle) {
    Misuse(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
  }
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED && capture->thread != &host.ThisThread()) {
    Misuse(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
  }
  std::erase(host.captures, capture);
  const auto status = std::exchange(capture->status, CU_STREAM_CAPTURE_STATUS_NONE);
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE && stream->behind == capture->captured) {
    *graph = AsPointer<CUgraph>(capture->graph);
    return CUDA_SUCCESS;
  }
  host.graphs.Remove(capture->graph);
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  Misuse(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, "the stream has not waited for all captured work");
}

CUresult StreamIsCapturing_v10000(CUstream handle, CUstreamCaptureStatus* status) {
  const auto stream = TheHost().StreamAt(handle);
  const auto captures = [](const auto& blocking) {
    return !blocking.expired() && IsOpen(blocking.lock()->capture);
  };
  if (stream->IsLegacy() && std::ranges::any_of(stream->context->blocking_streams, captures)) {
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  Deref(status) = stream->capture ? stream->capture->status : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

// Nodes have no handles here, so a stream's dependencies are reported as none.
CUresult StreamGetCaptureInfo_v12030(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                     CUgraph* graph, const CUgraphNode** /*dependencies*/,
                                     const CUgraphEdgeData** /*edges*/, size_t* dependency_count) {
  const CUresult result = StreamIsCapturing_v10000(handle, status);
  if (result != CUDA_SUCCESS || *status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return result;
  const std::uint64_t captured_into = TheHost().StreamAt(handle)->capture->graph;
  if (id != nullptr) *id = captured_into;
  if (graph != nullptr) *graph = AsPointer<CUgraph>(captured_into);
  if (dependency_count != nullptr) *dependency_count = 0;
  return CUDA_SUCCESS;
}

CUresult StreamGetCaptureInfo_v11030(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                                     CUgraph* graph, const CUgraphNode** dependencies,
                                     size_t* dependency_count) {
  return StreamGetCaptureInfo_v12030(handle, status, id, graph, dependencies, nullptr,
                                     dependency_count);
}

}  // namespace gpustream::sim
