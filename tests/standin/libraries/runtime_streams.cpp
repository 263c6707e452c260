// The runtime API: streams, events and graphs, whose handles are the driver's.
#include "runtime.hpp"

extern "C" {

cudaError_t cudaStreamCreate(cudaStream_t* stream) { STANDIN_FORWARD(cuStreamCreate(stream, 0)); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  STANDIN_FORWARD(cuStreamCreate(stream, flags));
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  STANDIN_FORWARD(cuStreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) { STANDIN_FORWARD(cuStreamDestroy(stream)); }

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  STANDIN_FORWARD(cuStreamGetFlags(stream, flags));
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  STANDIN_FORWARD(cuStreamGetPriority(stream, priority));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { STANDIN_FORWARD(cuStreamQuery(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  STANDIN_FORWARD(cuStreamSynchronize(stream));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  STANDIN_FORWARD(cuStreamWaitEvent(stream, event, flags));
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { STANDIN_FORWARD(cuEventCreate(event, 0)); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  STANDIN_FORWARD(cuEventCreate(event, flags & ~cudaEventInterprocess));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { STANDIN_FORWARD(cuEventDestroy(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  STANDIN_FORWARD(cuEventRecordWithFlags(event, stream, 0));
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  STANDIN_FORWARD(cuEventRecordWithFlags(event, stream, flags));
}

cudaError_t cudaEventQuery(cudaEvent_t event) { STANDIN_FORWARD(cuEventQuery(event)); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { STANDIN_FORWARD(cuEventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  STANDIN_FORWARD(cuEventElapsedTime(milliseconds, start, end));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  STANDIN_FORWARD(cuThreadExchangeStreamCaptureMode(reinterpret_cast<CUstreamCaptureMode*>(mode)));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  STANDIN_FORWARD(cuStreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  STANDIN_FORWARD(cuStreamEndCapture(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  STANDIN_FORWARD(cuStreamIsCapturing(stream, reinterpret_cast<CUstreamCaptureStatus*>(status)));
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  STANDIN_FORWARD(cuStreamGetCaptureInfo(stream, reinterpret_cast<CUstreamCaptureStatus*>(status),
                                         reinterpret_cast<cuuint64_t*>(id), graph, dependencies,
                                         reinterpret_cast<const CUgraphEdgeData**>(edges), count));
}
#endif

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  STANDIN_FORWARD(cuGraphGetNodes(graph, nodes, count));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { STANDIN_FORWARD(cuGraphDestroy(graph)); }

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long flags) {
  STANDIN_FORWARD(cuGraphInstantiateWithFlags(executable, graph, flags));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  STANDIN_FORWARD(cuGraphInstantiateWithFlags(executable, graph, flags));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  STANDIN_FORWARD(cuGraphLaunch(executable, stream));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  STANDIN_FORWARD(cuGraphExecDestroy(executable));
}
}
