// Graphs. A launch queues the captured work again, one operation after another.
#include <algorithm>

#include "sim/api/api.hpp"

namespace gpustream::sim {
namespace {

bool IsStillMapped(const Operation& operation, const Gpu& gpu) {
  Host& host = TheHost();
  try {
    for (const Range& range : operation.touches) {
      if (AddressSpace::IsDevice(range.address)) host.memory.CheckAccess(range, gpu, false);
    }
    return true;
  } catch (const Refusal& refusal) {
    host.Report(refusal.violation);
    return false;
  }
}

}  // namespace

CUresult GraphGetNodes_v10000(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  if (nodes != nullptr) Misuse(CUDA_ERROR_NOT_SUPPORTED, "a graph's nodes can only be counted");
  Deref(count) = TheHost().graphs.Get(AsNumber(graph))->work.size();
  return CUDA_SUCCESS;
}

CUresult GraphDestroy_v10000(CUgraph graph) {
  Host& host = TheHost();
  const auto fills_it = [&](const auto& capture) { return capture->graph == AsNumber(graph); };
  Require(std::ranges::none_of(host.captures, fills_it), "the graph is still being captured");
  host.graphs.Remove(AsNumber(graph));
  return CUDA_SUCCESS;
}

CUresult GraphInstantiateWithFlags_v11040(CUgraphExec* executable, CUgraph graph,
                                          unsigned long long /*flags*/) {
  Host& host = TheHost();
  CUgraphExec& result = Deref(executable);
  auto copy = std::make_shared<Graph>(*host.graphs.Get(AsNumber(graph)));
  result = AsPointer<CUgraphExec>(host.executable_graphs.Add(std::move(copy)));
  return CUDA_SUCCESS;
}

CUresult GraphLaunch_v10000(CUgraphExec executable, CUstream handle) {
  Host& host = TheHost();
  const auto graph = host.executable_graphs.Get(AsNumber(executable));
  const auto stream = host.StreamAt(handle);
  if (IsOpen(stream->capture)) {
    stream->capture->status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    Misuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing a graph");
  }
  Operation start;
  start.after = {graph->last_launch};  // on whichever stream that was
  graph->last_launch = host.Enqueue(stream, std::move(start));
  for (const Operation& operation : graph->work) {
    // The addresses were checked when they were captured, so a stale one is a fault on the GPU.
    if (!IsStillMapped(operation, *stream->context->gpu)) {
      host.SetStickyError(CUDA_ERROR_ILLEGAL_ADDRESS);
      break;
    }
    graph->last_launch = host.Enqueue(stream, operation);
  }
  return CUDA_SUCCESS;
}

CUresult GraphExecDestroy_v10000(CUgraphExec executable) {
  TheHost().executable_graphs.Remove(AsNumber(executable));
  return CUDA_SUCCESS;
}

}  // namespace gpustream::sim
