// All that the core assumes of PyTorch's C++ side, which promises nothing between releases.
//
// Linking against PyTorch would tie a build to one release, so each piece is found by its mangled
// name, which spells out its parameters.
// A release that lacks a piece is refused.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace gpustream::torch {

// c10's types, member for member.
using Gpu = signed char;
using PoolId = std::pair<unsigned long long, unsigned long long>;
using Deleter = void (*)(void*);
using StreamFilter = std::function<bool(CUstream)>;

struct Device {
  static constexpr std::int8_t kCuda = 1;
  std::int8_t type;
  Gpu index;
};

struct Stream {
  Device device;
  std::int64_t id;
};

struct DataPtr {
  void* data;
  std::unique_ptr<void, Deleter> owner;
  Device device;
};

struct CheckpointDelta {
  std::vector<void*> freed;
  std::vector<DataPtr> allocated;
};

// Virtual methods of c10's CUDAAllocator. The first parameter is `this`.
struct Methods {
  DataPtr (*allocate)(void*, std::size_t) = nullptr;
  void* (*raw_alloc)(void*, std::size_t) = nullptr;
  void* (*raw_alloc_with_stream)(void*, std::size_t, CUstream) = nullptr;
  void (*raw_delete)(void*, void*) = nullptr;
  Deleter (*raw_deleter)(void*) = nullptr;
  void (*record_stream)(void*, const DataPtr&, Stream) = nullptr;
  void (*empty_cache)(void*, PoolId) = nullptr;
  void (*hold_pool)(void*, Gpu, PoolId, std::shared_ptr<void> segment_source) = nullptr;
  int (*count_pool_holds)(void*, Gpu, PoolId) = nullptr;
  void (*set_last_resort)(void*, Gpu, PoolId, bool) = nullptr;
  void (*begin_pool)(void*, Gpu, PoolId, StreamFilter) = nullptr;
  void (*end_pool)(void*, Gpu, PoolId) = nullptr;
  void (*release_pool)(void*, Gpu, PoolId) = nullptr;
  CheckpointDelta (*restore_pool)(void*, Gpu, std::shared_ptr<void> state) = nullptr;
  void (*cache_info)(void*, Gpu, std::size_t* largest) = nullptr;
  int (*copy_async)(void*, void* target, int target_gpu, const void* source, int source_gpu,
                    std::size_t, CUstream, bool are_peers) = nullptr;
  DataPtr (*allocate_at)(void*, std::size_t, void* address) = nullptr;  // only in later releases
};

// PyTorch's caching allocator, with the methods that it was built with.
struct Native : Methods {
  void* self = nullptr;
};

// Finds and checks every piece, without starting CUDA. Returns what is missing, or nothing.
// `release` is like "2.11".
std::string Inspect(const std::string& release);

// Null unless Inspect found every piece. All that follows needs that.
const Native* FindNative() noexcept;
// From now on PyTorch calls these in place of its own, where they are not null.
void Replace(const Methods& hooks);

Gpu CurrentGpu();
CUstream CurrentStream(Gpu gpu);
// False once PyTorch may have destroyed this thread's record of them, as the thread or the process
// ends. Tensors are freed even then.
bool HasCurrentStreams() noexcept;
void NoteExit() noexcept;
// Whether `handle` is the current stream and one of PyTorch's pool, which it never destroys.
bool IsOwnCurrentStream(Gpu gpu, CUstream handle);
CUstream HandleOf(Stream stream);
Stream ToStream(Gpu gpu, CUstream external);
bool IsInBackward();

// What a pool asks for its segments.
std::shared_ptr<void> MakeSegmentSource(
    std::function<void*(std::size_t, int, CUstream)> allocate,
    std::function<void(void*, std::size_t, int, CUstream)> free);
// Calls on PyTorch's own CUDA runtime. Malloc returns null if the card is full.
void* RuntimeMalloc(std::size_t nbytes);
void RuntimeFree(void* pointer) noexcept;
int RuntimeCopyToPeer(void* target, int target_gpu, const void* source, int source_gpu,
                      std::size_t nbytes, CUstream stream);

bool IsProfilingMemory();
// A free has a negative size.
void ReportToProfiler(void* pointer, std::int64_t nbytes, std::size_t in_use_bytes, Gpu gpu);
void DropBlasWorkspaces(CUstream stream);
// PyTorch forgets them, and they live as long as the result. Null if it has none, and after 2.16.
std::shared_ptr<void> TakeBlasWorkspaces(CUstream stream);
// `visit` runs under PyTorch's lock, so the workspace stays meanwhile. It sees none after 2.16.
void VisitBlasWorkspaces(const std::function<void(CUstream, void*)>& visit);

// Throws PyTorch's c10::OutOfMemoryError, which Python sees as torch.OutOfMemoryError and which
// its cuDNN code catches to try a smaller workspace.
[[noreturn]] void ThrowOutOfMemory(const std::string& cause);

}  // namespace gpustream::torch
