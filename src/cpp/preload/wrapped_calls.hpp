// Every driver function that this library stands in front of. All others are left alone.
//
// A row has the name that cuGetProcAddress takes, the suffix of the exported symbol, the version of
// that form, the parameters, the arguments, and what to do with the `call` in this `process`. The
// rows of STREAM have a second form, for per-thread default streams, and so a second version.
#pragma once

// clang-format off
#define GPUSTREAM_KERNEL_PARAMETERS                                                                \
  CUfunction kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, \
  unsigned shared, CUstream stream, void** values

#define GPUSTREAM_WRAPPED_CALLS(PLAIN, STREAM)                                                     \
  PLAIN(GetProcAddress, , 11030,                                                                   \
        (const char* name, void** found, int version, cuuint64_t flags),                           \
        (name, found, version, flags), Substitute(call, name, found, version, flags))              \
  PLAIN(GetProcAddress, _v2, 12000,                                                                \
        (const char* name, void** found, int version, cuuint64_t flags,                            \
         CUdriverProcAddressQueryResult* status),                                                  \
        (name, found, version, flags, status), Substitute(call, name, found, version, flags))      \
                                                                                                   \
  PLAIN(MemGetInfo, _v2, 3020, (size_t* free, size_t* total), (free, total),                       \
        process->ReportMemory(call, free, total))                                                  \
  PLAIN(DeviceTotalMem, _v2, 3020, (size_t* total, CUdevice device), (total, device),              \
        process->ReportTotal(call, total, device))                                                 \
                                                                                                   \
  PLAIN(MemAlloc, _v2, 3020, (CUdeviceptr* address, size_t bytes), (address, bytes),               \
        process->allocations.Allocate(call, address, bytes))                                       \
  PLAIN(MemAllocManaged, , 6000, (CUdeviceptr* address, size_t bytes, unsigned flags),             \
        (address, bytes, flags), process->allocations.Allocate(call, address, bytes))              \
  PLAIN(MemAllocPitch, _v2, 3020,                                                                  \
        (CUdeviceptr* address, size_t* pitch, size_t width, size_t height, unsigned element),      \
        (address, pitch, width, height, element),                                                  \
        process->allocations.Allocate(call, address, width, height, pitch))                        \
  PLAIN(MemFree, _v2, 3020, (CUdeviceptr address), (address),                                      \
        process->allocations.Free(call, address))                                                  \
  STREAM(MemFreeAsync, , 11020, 11020, (CUdeviceptr address, CUstream stream), (address, stream),  \
         process->allocations.Free(call, address))                                                 \
                                                                                                   \
  PLAIN(ArrayCreate, _v2, 3020, (CUarray* array, const CUDA_ARRAY_DESCRIPTOR* shape),              \
        (array, shape), process->allocations.CreateArray(call, array, shape))                      \
  PLAIN(Array3DCreate, _v2, 3020, (CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape),          \
        (array, shape), process->allocations.CreateArray(call, array, shape))                      \
  PLAIN(MipmappedArrayCreate, , 5000,                                                              \
        (CUmipmappedArray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape, unsigned levels),          \
        (array, shape, levels), process->allocations.CreateArray(call, array, shape, levels))      \
  PLAIN(ArrayDestroy, , 2000, (CUarray array), (array),                                            \
        process->allocations.DestroyArray(call, array))                                            \
  PLAIN(MipmappedArrayDestroy, , 5000, (CUmipmappedArray array), (array),                          \
        process->allocations.DestroyArray(call, array))                                            \
                                                                                                   \
  PLAIN(MemCreate, , 10020,                                                                        \
        (Handle* handle, size_t bytes, const CUmemAllocationProp* properties, Flags flags),        \
        (handle, bytes, properties, flags),                                                        \
        process->allocations.Create(call, handle, bytes, properties))                              \
  PLAIN(MemRetainAllocationHandle, , 11000, (Handle* handle, void* address), (handle, address),    \
        process->allocations.Retain(call, handle, address))                                        \
  PLAIN(MemRelease, , 10020, (Handle handle), (handle),                                            \
        process->allocations.Release(call, handle))                                                \
  PLAIN(MemMap, , 10020,                                                                           \
        (CUdeviceptr address, size_t bytes, size_t offset, Handle handle, Flags flags),            \
        (address, bytes, offset, handle, flags),                                                   \
        process->allocations.Map(call, address, bytes, handle))                                    \
  PLAIN(MemUnmap, , 10020, (CUdeviceptr address, size_t bytes), (address, bytes),                  \
        process->allocations.Unmap(call, address, bytes))                                          \
                                                                                                   \
  STREAM(MemAllocAsync, , 11020, 11020, (CUdeviceptr* address, size_t bytes, CUstream stream),     \
         (address, bytes, stream),                                                                 \
         process->pools.Allocate(call, address, bytes, nullptr, meant(stream)))                    \
  STREAM(MemAllocFromPoolAsync, , 11020, 11020,                                                    \
         (CUdeviceptr* address, size_t bytes, CUmemoryPool pool, CUstream stream),                 \
         (address, bytes, pool, stream),                                                           \
         process->pools.Allocate(call, address, bytes, pool, meant(stream)))                       \
  PLAIN(MemPoolCreate, , 11020, (CUmemoryPool* pool, const CUmemPoolProps* properties),            \
        (pool, properties), process->pools.Create(call, pool, properties))                         \
  PLAIN(MemPoolDestroy, , 11020, (CUmemoryPool pool), (pool), process->pools.Destroy(call, pool))  \
  PLAIN(MemPoolTrimTo, , 11020, (CUmemoryPool pool, size_t bytes), (pool, bytes),                  \
        process->pools.RecountAfter(call))                                                         \
  PLAIN(DeviceGraphMemTrim, , 11040, (CUdevice device), (device),                                  \
        process->pools.RecountAfter(call))                                                         \
  PLAIN(GraphAddMemAllocNode, , 11040,                                                             \
        (CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,                 \
         CUDA_MEM_ALLOC_NODE_PARAMS* what),                                                        \
        (node, graph, after, count, what), process->pools.AddToGraph(call, what))                  \
  PLAIN(GraphAddNode, , 12020,                                                                     \
        (CUgraphNode* node, CUgraph graph, const CUgraphNode* after, size_t count,                 \
         CUgraphNodeParams* what),                                                                 \
        (node, graph, after, count, what), process->pools.AddToGraph(call, what))                  \
  PLAIN(GraphAddNode, _v2, 12030,                                                                  \
        (CUgraphNode* node, CUgraph graph, const CUgraphNode* after, const CUgraphEdgeData* edges, \
         size_t count, CUgraphNodeParams* what),                                                   \
        (node, graph, after, edges, count, what), process->pools.AddToGraph(call, what))           \
  STREAM(GraphInstantiateWithParams, , 12000, 12000,                                               \
         (CUgraphExec* made, CUgraph graph, CUDA_GRAPH_INSTANTIATE_PARAMS* how),                   \
         (made, graph, how), process->pools.InstantiateGraph(call, how, meant(nullptr)))           \
  STREAM(GraphUpload, , 11010, 11010, (CUgraphExec graph, CUstream stream), (graph, stream),       \
         process->pools.UploadGraph(call, meant(stream)))                                          \
                                                                                                   \
  STREAM(LaunchKernel, , 4000, 7000, (GPUSTREAM_KERNEL_PARAMETERS, void** extra),                  \
         (kernel, gx, gy, gz, bx, by, bz, shared, stream, values, extra),                          \
         process->pacing.Launch(call, meant(stream)))                                              \
  STREAM(LaunchCooperativeKernel, , 9000, 9000, (GPUSTREAM_KERNEL_PARAMETERS),                     \
         (kernel, gx, gy, gz, bx, by, bz, shared, stream, values),                                 \
         process->pacing.Launch(call, meant(stream)))                                              \
  STREAM(LaunchKernelEx, , 11060, 11060,                                                           \
         (const CUlaunchConfig* config, CUfunction kernel, void** values, void** extra),           \
         (config, kernel, values, extra),                                                          \
         config == nullptr ? call() : process->pacing.Launch(call, meant(config->hStream)))        \
  STREAM(GraphLaunch, , 10000, 10000, (CUgraphExec graph, CUstream stream), (graph, stream),       \
         process->pacing.Launch(                                                                   \
             [&] { return process->pools.LaunchGraph(call, graph, meant(stream)); },               \
             meant(stream)))                                                                       \
  STREAM(StreamBeginCapture, _v2, 10010, 10010, (CUstream stream, CUstreamCaptureMode mode),       \
         (stream, mode), process->pacing.BeginCapture(call, meant(stream)))                        \
  STREAM(StreamBeginCaptureToGraph, , 12030, 12030,                                                \
         (CUstream stream, CUgraph graph, const CUgraphNode* after, const CUgraphEdgeData* edges,  \
          size_t count, CUstreamCaptureMode mode),                                                 \
         (stream, graph, after, edges, count, mode),                                               \
         process->pacing.BeginCapture(call, meant(stream)))                                        \
  STREAM(StreamEndCapture, , 10000, 10000, (CUstream stream, CUgraph* graph), (stream, graph),     \
         process->pacing.EndCapture(call, meant(stream)))                                          \
                                                                                                   \
  PLAIN(StreamDestroy, , 2000, (CUstream stream), (stream), process->DestroyStream(call, stream))  \
  PLAIN(StreamDestroy, _v2, 4000, (CUstream stream), (stream),                                     \
        process->DestroyStream(call, stream))                                                      \
  PLAIN(CtxDestroy, , 2000, (CUcontext ended), (ended), process->DestroyContext(call, ended))      \
  PLAIN(CtxDestroy, _v2, 4000, (CUcontext ended), (ended), process->DestroyContext(call, ended))   \
  PLAIN(DevicePrimaryCtxReset, , 7000, (CUdevice device), (device),                                \
        process->ResetPrimaryContext(call, device))                                                \
  PLAIN(DevicePrimaryCtxReset, _v2, 11000, (CUdevice device), (device),                            \
        process->ResetPrimaryContext(call, device))                                                \
  PLAIN(DevicePrimaryCtxRelease, , 7000, (CUdevice device), (device),                              \
        process->ReleasePrimaryContext(call, device))                                              \
  PLAIN(DevicePrimaryCtxRelease, _v2, 11000, (CUdevice device), (device),                          \
        process->ReleasePrimaryContext(call, device))
// clang-format on
