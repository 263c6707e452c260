// Access from one GPU to another's memory.
#include "sim/api/api.hpp"

namespace gpustream::sim {
namespace {

std::shared_ptr<Context> LiveContext(CUcontext handle) {
  auto context = TheHost().contexts.Get(AsNumber(handle));
  CheckAlive(*context);
  return context;
}

}  // namespace

CUresult DeviceCanAccessPeer_v4000(int* can_access, CUdevice device, CUdevice peer) {
  Host& host = TheHost();
  Deref(can_access) = host.GpuAt(device).IsPeerOf(host.GpuAt(peer)) ? 1 : 0;
  return CUDA_SUCCESS;
}

// It says nothing of mapped pages: only cuMemSetAccess opens those.
CUresult CtxEnablePeerAccess_v4000(CUcontext peer_handle, unsigned flags) {
  const auto context = TheHost().CurrentContext();
  const Gpu& peer = *LiveContext(peer_handle)->gpu;
  Require(flags == 0, "the flags must be 0");
  if (&peer == context->gpu) return CUDA_ERROR_INVALID_DEVICE;
  if (!context->gpu->IsPeerOf(peer)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  if ((context->enabled_peers & peer.Bit()) != 0) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  context->enabled_peers |= peer.Bit();
  return CUDA_SUCCESS;
}

CUresult MemcpyPeerAsync_v4000(CUdeviceptr target, CUcontext target_context, CUdeviceptr source,
                               CUcontext source_context, size_t size, CUstream stream) {
  LiveContext(target_context);
  LiveContext(source_context);
  return MemcpyDtoDAsync_v3020(target, source, size, stream);
}

}  // namespace gpustream::sim
