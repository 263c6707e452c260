// Memory that belongs to graphs. A node gets its address when it is made and its memory when its
// graph is launched, and keeps that memory until cuDeviceGraphMemTrim. Nodes share none.
#include <map>
#include <vector>

#include "memory.hpp"

namespace standin {
namespace {

struct GraphAllocation {
  Pages pages;
  bool launched = false;  // since it was last trimmed
  bool live = false;      // a launch has allocated it, and nothing has freed it
  LastUse last_use;
};

struct MemoryNodes {
  std::vector<GraphAllocation*> allocated;
  std::vector<GraphAllocation*> freed;
  bool frees_on_launch = false;
};

auto& graph_allocations = *new std::map<CUdeviceptr, GraphAllocation>;
auto& memory_nodes = *new std::map<const void*, MemoryNodes>;  // of graphs and executable ones

CUresult AddAllocation(CUgraph graph, CUdevice device, size_t bytes, CUdeviceptr* address) {
  const std::lock_guard lock(memory_mutex);
  GraphAllocation allocation;
  if (const CUresult result = allocation.pages.Reserve(device, bytes)) return result;
  *address = allocation.pages.address;
  memory_nodes[graph].allocated.push_back(&(graph_allocations[*address] = allocation));
  return CUDA_SUCCESS;
}

CUresult Upload(const MemoryNodes& nodes) {
  for (GraphAllocation* allocation : nodes.allocated) {
    if (const CUresult result = allocation->pages.Map()) return result;
    allocation->launched = true;
  }
  return CUDA_SUCCESS;
}

}  // namespace

CUgraph CapturedGraph(CUstream stream) {
  CUstreamCaptureStatus status{};
  CUgraph graph = nullptr;
  cuStreamGetCaptureInfo(stream, &status, nullptr, &graph, nullptr, nullptr, nullptr);
  return graph;
}

// The simulator checks a copy's addresses as it is captured, so there is memory until the end.
CUresult AllocateInCapture(CUgraph graph, CUdevice device, size_t bytes, CUdeviceptr* address) {
  const std::lock_guard lock(memory_mutex);
  const CUresult result = AddAllocation(graph, device, bytes, address);
  if (result == CUDA_SUCCESS) graph_allocations[*address].pages.Map();
  return result;
}

std::optional<CUresult> FreeGraphMemory(CUdeviceptr address, CUstream stream) {
  const std::lock_guard lock(memory_mutex);
  const auto found = graph_allocations.find(address);
  if (found == graph_allocations.end()) return std::nullopt;
  if (CUgraph graph = CapturedGraph(stream)) {
    memory_nodes[graph].freed.push_back(&found->second);
    return CUDA_SUCCESS;
  }
  if (!found->second.live) return CUDA_ERROR_INVALID_VALUE;
  found->second.live = false;
  found->second.last_use.Record(stream);
  return CUDA_SUCCESS;
}

}  // namespace standin

using standin::graph_allocations;
using standin::GraphAllocation;
using standin::memory_mutex;
using standin::memory_nodes;

#undef cuGraphAddNode

extern "C" {

// The simulator makes graphs only by capture.
CUresult cuGraphCreate(CUgraph* graph, unsigned /*flags*/) {
  CUstream stream = nullptr;
  if (const CUresult result = cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING)) return result;
  cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  cuStreamEndCapture(stream, graph);
  return cuStreamDestroy(stream);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  const std::lock_guard lock(memory_mutex);
  const CUresult result = STANDIN_SIMULATED(cuStreamEndCapture, 10000)(stream, graph);
  if (result != CUDA_SUCCESS) return result;
  for (GraphAllocation* allocation : memory_nodes[*graph].allocated) allocation->pages.Unmap();
  return CUDA_SUCCESS;
}

CUresult cuGraphAddMemAllocNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                                CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  const CUresult result = standin::AddAllocation(graph, parameters->poolProps.location.id,
                                                 parameters->bytesize, &parameters->dptr);
  *node = reinterpret_cast<CUgraphNode>(parameters->dptr);
  return result;
}

CUresult cuGraphAddMemFreeNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                               CUdeviceptr address) {
  const std::lock_guard lock(memory_mutex);
  if (!graph_allocations.contains(address)) return CUDA_ERROR_INVALID_VALUE;
  memory_nodes[graph].freed.push_back(&graph_allocations[address]);
  *node = reinterpret_cast<CUgraphNode>(address + 1);
  return CUDA_SUCCESS;
}

CUresult cuGraphAddNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,
                        CUgraphNodeParams* parameters) {
  if (parameters->type == CU_GRAPH_NODE_TYPE_MEM_FREE) {
    return cuGraphAddMemFreeNode(node, graph, after, count, parameters->free.dptr);
  }
  if (parameters->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) {
    return static_cast<CUresult>(standin::ReportMissing("cuGraphAddNode"));
  }
  // The two versions of these parameters have the same fields.
  return cuGraphAddMemAllocNode(node, graph, after, count,
                                reinterpret_cast<CUDA_MEM_ALLOC_NODE_PARAMS*>(&parameters->alloc));
}

CUresult cuGraphAddNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode* after,
                           const CUgraphEdgeData*, size_t count, CUgraphNodeParams* parameters) {
  return cuGraphAddNode(node, graph, after, count, parameters);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long flags) {
  const std::lock_guard lock(memory_mutex);
  const CUresult result =
      STANDIN_SIMULATED(cuGraphInstantiateWithFlags, 11040)(executable, graph, flags);
  if (result != CUDA_SUCCESS) return result;
  standin::MemoryNodes& nodes = memory_nodes[*executable] = memory_nodes[graph];
  nodes.frees_on_launch = (flags & CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH) != 0;
  return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream /*stream*/) {
  const std::lock_guard lock(memory_mutex);
  return Upload(memory_nodes[executable]);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const std::lock_guard lock(memory_mutex);
  const standin::MemoryNodes& nodes = memory_nodes[executable];
  for (const GraphAllocation* allocation : nodes.allocated) {
    if (allocation->live && !nodes.frees_on_launch) return CUDA_ERROR_INVALID_VALUE;
  }
  if (const CUresult result = Upload(nodes)) return result;
  const CUresult result = STANDIN_SIMULATED(cuGraphLaunch, 10000)(executable, stream);
  if (result != CUDA_SUCCESS) return result;
  for (GraphAllocation* allocation : nodes.allocated) allocation->live = true;
  for (GraphAllocation* allocation : nodes.freed) {
    allocation->live = false;
    allocation->last_use.Record(stream);
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
  const std::lock_guard lock(memory_mutex);
  for (auto& [address, allocation] : graph_allocations) {
    if (allocation.pages.device != device || !allocation.launched || allocation.live) continue;
    if (!allocation.last_use.IsOver()) continue;
    allocation.pages.Unmap();
    allocation.launched = false;
  }
  return CUDA_SUCCESS;
}

// All the memory is some graph's, so what is used is what is reserved. No high marks are kept.
CUresult cuDeviceGetGraphMemAttribute(CUdevice device, CUgraphMem_attribute, void* value) {
  const std::lock_guard lock(memory_mutex);
  cuuint64_t& bytes = *static_cast<cuuint64_t*>(value) = 0;
  for (const auto& [address, allocation] : graph_allocations) {
    if (allocation.pages.device == device && allocation.launched) bytes += allocation.pages.bytes;
  }
  return CUDA_SUCCESS;
}
}
