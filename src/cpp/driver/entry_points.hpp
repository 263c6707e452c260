// Every driver function that the core calls, with the version that selects its ABI.
// The version is pinned: asking for a newer one can return a function with other arguments.
#pragma once

// clang-format off
#define GPUSTREAM_REQUIRED_ENTRY_POINTS(X)       \
  X(GetErrorName, 6000)                          \
  X(GetErrorString, 6000)                        \
  X(Init, 2000)                                  \
  X(DeviceGet, 2000)                             \
  X(DeviceGetCount, 2000)                        \
  X(DeviceGetName, 2000)                         \
  X(DeviceGetUuid, 11040)                        \
  X(DeviceGetAttribute, 2000)                    \
  X(DeviceTotalMem, 3020)                        \
  X(DevicePrimaryCtxRetain, 7000)                \
  X(DevicePrimaryCtxRelease, 11000)              \
  X(CtxGetCurrent, 4000)                         \
  X(CtxGetDevice, 2000)                          \
  X(CtxPushCurrent, 4000)                        \
  X(CtxPopCurrent, 4000)                         \
  X(CtxGetStreamPriorityRange, 5050)             \
  X(ThreadExchangeStreamCaptureMode, 10010)      \
  X(StreamCreateWithPriority, 5050)              \
  X(StreamDestroy, 4000)                         \
  X(StreamGetPriority, 5050)                     \
  X(StreamGetCtx, 9020)                          \
  X(StreamIsCapturing, 10000)                    \
  X(StreamQuery, 2000)                           \
  X(StreamWaitEvent, 3020)                       \
  X(EventCreate, 2000)                           \
  X(EventDestroy, 4000)                          \
  X(EventRecord, 2000)                           \
  X(EventQuery, 2000)                            \
  X(EventElapsedTime, 2000)                      \
  X(MemGetInfo, 3020)                            \
  X(MemAlloc, 3020)                              \
  X(MemFree, 3020)                               \
  X(MemHostAlloc, 2020)                          \
  X(MemFreeHost, 2000)                           \
  X(MemcpyHtoDAsync, 3020)                       \
  X(MemcpyDtoHAsync, 3020)                       \
  X(MemcpyDtoDAsync, 3020)                       \
  X(MemsetD8Async, 3020)                         \
  X(LibraryLoadData, 12000)                      \
  X(LibraryUnload, 12000)                        \
  X(LibraryGetKernel, 12000)                     \
  X(LaunchKernel, 4000)

// The core works without these, less the feature that needs them.
#define GPUSTREAM_OPTIONAL_ENTRY_POINTS(X)       \
  X(DeviceCanAccessPeer, 4000)                   \
  X(DevicePrimaryCtxGetState, 7000)              \
  X(MemGetAllocationGranularity, 10020)          \
  X(MemAddressReserve, 10020)                    \
  X(MemAddressFree, 10020)                       \
  X(MemCreate, 10020)                            \
  X(MemRelease, 10020)                           \
  X(MemMap, 10020)                               \
  X(MemUnmap, 10020)                             \
  X(MemSetAccess, 10020)                         \
  X(DeviceGetDevResource, 12040)                 \
  X(GreenCtxGetDevResource, 12040)               \
  X(DevSmResourceSplitByCount, 12040)            \
  X(DevResourceGenerateDesc, 12040)              \
  X(GreenCtxCreate, 12040)                       \
  X(GreenCtxDestroy, 12040)                      \
  X(GreenCtxRecordEvent, 12040)                  \
  X(StreamGetGreenCtx, 12040)                    \
  X(CtxFromGreenCtx, 12040)                      \
  X(GreenCtxStreamCreate, 12050)
// clang-format on
