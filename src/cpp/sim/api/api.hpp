// The entry points that the simulator implements. Each is declared from NVIDIA's typedef for its
// version, so a definition with other arguments does not link.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>
#include <type_traits>

#include "sim/host.hpp"

// clang-format off
#define GPUSTREAM_SIM_ENTRY_POINTS(X)                         \
  X(GetProcAddress, 11030, kPure)                             \
  X(GetProcAddress, 12000, kPure)                             \
  X(GetErrorName, 6000, kPure)                                \
  X(GetErrorString, 6000, kPure)                              \
  X(DriverGetVersion, 2020, kBeforeInit)                      \
  X(Init, 2000, kBeforeInit)                                  \
  X(DeviceGet, 2000, kHostOnly)                               \
  X(DeviceGetCount, 2000, kHostOnly)                          \
  X(DeviceGetName, 2000, kHostOnly)                           \
  X(DeviceGetUuid, 11040, kHostOnly)                          \
  X(DeviceGetAttribute, 2000, kHostOnly)                      \
  X(DeviceTotalMem, 3020, kHostOnly)                          \
  X(DevicePrimaryCtxRetain, 7000, kPlain)                     \
  X(DevicePrimaryCtxRelease, 11000, kReleases)                \
  X(DevicePrimaryCtxGetState, 7000, kHostOnly)                \
  X(CtxGetCurrent, 4000, kHostOnly)                           \
  X(CtxSetCurrent, 4000, kHostOnly)                           \
  X(CtxPushCurrent, 4000, kHostOnly)                          \
  X(CtxPopCurrent, 4000, kHostOnly | kReleases)               \
  X(CtxGetDevice, 2000, kHostOnly)                            \
  X(CtxGetDevice, 13000, kHostOnly)                           \
  X(CtxSynchronize, 2000, kUnsafe)                            \
  X(CtxSynchronize, 13000, kUnsafe)                           \
  X(CtxGetStreamPriorityRange, 5050, kPlain)                  \
  X(StreamCreate, 2000, kPlain)                               \
  X(StreamCreateWithPriority, 5050, kPlain)                   \
  X(StreamDestroy, 4000, kReleases)                           \
  X(StreamGetPriority, 5050, kPlain)                          \
  X(StreamGetFlags, 5050, kPlain)                             \
  X(StreamGetCtx, 9020, kPlain)                               \
  X(StreamGetCtx, 12050, kPlain)                              \
  X(StreamQuery, 2000, kUnsafe)                               \
  X(StreamSynchronize, 2000, kUnsafe)                         \
  X(StreamWaitEvent, 3020, kPlain)                            \
  X(EventCreate, 2000, kPlain)                                \
  X(EventDestroy, 4000, kReleases)                            \
  X(EventRecord, 2000, kPlain)                                \
  X(EventRecordWithFlags, 11010, kPlain)                      \
  X(EventQuery, 2000, kUnsafe)                                \
  X(EventSynchronize, 2000, kUnsafe)                          \
  X(EventElapsedTime, 2000, kPlain)                           \
  X(ThreadExchangeStreamCaptureMode, 10010, kHostOnly | kReleases) \
  X(StreamBeginCapture, 10010, kPlain)                        \
  X(StreamEndCapture, 10000, kPlain)                          \
  X(StreamIsCapturing, 10000, kPlain)                         \
  X(StreamGetCaptureInfo, 11030, kPlain)                      \
  X(StreamGetCaptureInfo, 12030, kPlain)                      \
  X(GraphGetNodes, 10000, kPlain)                             \
  X(GraphDestroy, 10000, kReleases)                           \
  X(GraphInstantiateWithFlags, 11040, kPlain)                 \
  X(GraphLaunch, 10000, kPlain)                               \
  X(GraphExecDestroy, 10000, kReleases)                       \
  X(PointerGetAttribute, 4000, kPlain)                        \
  X(MemGetInfo, 3020, kPlain)                                 \
  X(MemAlloc, 3020, kUnsafe)                                  \
  X(MemFree, 3020, kUnsafe | kReleases)                       \
  X(MemHostAlloc, 2020, kUnsafe)                              \
  X(MemAllocHost, 3020, kUnsafe)                              \
  X(MemFreeHost, 2000, kUnsafe | kReleases)                   \
  X(MemcpyAsync, 4000, kPlain)                                \
  X(MemcpyHtoDAsync, 3020, kPlain)                            \
  X(MemcpyDtoHAsync, 3020, kPlain)                            \
  X(MemcpyDtoDAsync, 3020, kPlain)                            \
  X(MemcpyPeerAsync, 4000, kPlain)                            \
  X(DeviceCanAccessPeer, 4000, kHostOnly)                     \
  X(CtxEnablePeerAccess, 4000, kPlain)                        \
  X(MemsetD8Async, 3020, kPlain)                              \
  X(MemGetAllocationGranularity, 10020, kVirtual)             \
  X(MemAddressReserve, 10020, kVirtual | kUnsafe)             \
  X(MemAddressFree, 10020, kVirtual | kUnsafe | kReleases)    \
  X(MemCreate, 10020, kVirtual | kUnsafe)                     \
  X(MemRelease, 10020, kVirtual | kUnsafe | kReleases)        \
  X(MemMap, 10020, kVirtual | kUnsafe)                        \
  X(MemUnmap, 10020, kVirtual | kUnsafe | kReleases)          \
  X(MemSetAccess, 10020, kVirtual | kUnsafe)                  \
  X(LibraryLoadData, 12000, kUnsafe)                          \
  X(LibraryUnload, 12000, kUnsafe | kReleases)                \
  X(LibraryGetKernel, 12000, kPlain)                          \
  X(LaunchKernel, 4000, kPlain)                               \
  X(DeviceGetDevResource, 12040, kPlain)                      \
  X(CtxGetDevResource, 12040, kPlain)                         \
  X(GreenCtxGetDevResource, 12040, kPlain)                    \
  X(DevSmResourceSplitByCount, 12040, kPlain)                 \
  X(DevResourceGenerateDesc, 12040, kPlain)                   \
  X(GreenCtxCreate, 12040, kPlain)                            \
  X(GreenCtxDestroy, 12040, kReleases)                        \
  X(GreenCtxRecordEvent, 12040, kPlain)                       \
  X(CtxFromGreenCtx, 12040, kPlain)                           \
  X(StreamGetGreenCtx, 12040, kPlain)                         \
  X(GreenCtxStreamCreate, 12050, kPlain)
// clang-format on

namespace gpustream::sim {

// How the gate in lookup.cpp treats a call.
enum CallTraits : unsigned {  // NOLINT(performance-enum-size)
  kPlain = 0,
  kHostOnly = 1,  // works after a sticky error
  kBeforeInit = 2 | kHostOnly,
  kPure = 4 | kBeforeInit,  // is not counted, and fails only when named
  kUnsafe = 8,              // is forbidden during a graph capture
  kReleases = 16,           // does its work even when it is made to fail
  kVirtual = 32,            // needs support for virtual memory
};

// These run with the host's lock held.
#define GPUSTREAM_SIM_DECLARE(name, version, traits) \
  std::remove_pointer_t<PFN_cu##name##_v##version> name##_v##version;
GPUSTREAM_SIM_ENTRY_POINTS(GPUSTREAM_SIM_DECLARE)
#undef GPUSTREAM_SIM_DECLARE

bool IsImplemented(std::string_view call);

}  // namespace gpustream::sim
