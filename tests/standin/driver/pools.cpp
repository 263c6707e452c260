// Stream-ordered allocation. A pool keeps freed memory until it is trimmed, or until the program
// synchronizes and the pool holds more than its release threshold.
#include <algorithm>
#include <cstdint>
#include <list>
#include <map>

#include "memory.hpp"

namespace standin {
namespace {

struct Block {
  size_t bytes = 0;
  std::optional<CUstream> freed_on = std::nullopt;
  LastUse last_use = {};
};

struct Chunk {
  // Another stream gets a freed block only once the stream that freed it has come that far.
  std::optional<CUdeviceptr> Take(size_t bytes, CUstream stream) {
    ForgetFreed();
    CUdeviceptr gap = pages.address;
    for (auto& [address, block] : blocks) {
      if (address - gap >= bytes) break;
      if (block.freed_on == stream && block.bytes >= bytes) {
        block.freed_on.reset();
        return address;
      }
      gap = address + block.bytes;
    }
    if (pages.address + pages.bytes - gap < bytes) return std::nullopt;
    blocks[gap].bytes = bytes;
    return gap;
  }

  void ForgetFreed() {
    for (auto next = blocks.begin(); next != blocks.end();) {
      const bool over = next->second.freed_on && next->second.last_use.IsOver();
      next = over ? blocks.erase(next) : std::next(next);
    }
  }

  Pages pages;
  std::map<CUdeviceptr, Block> blocks;
};

struct Pool {
  CUresult Allocate(CUdeviceptr* address, size_t bytes, CUstream stream) {
    for (Chunk& chunk : chunks) {
      if (const auto taken = chunk.Take(bytes, stream)) {
        *address = *taken;
        return CUDA_SUCCESS;
      }
    }
    Chunk chunk;
    if (const CUresult result = chunk.pages.Reserve(device, bytes)) return result;
    if (chunk.pages.Map() != CUDA_SUCCESS) TrimTo(0);
    if (const CUresult result = chunk.pages.Map()) {
      Release(chunk.pages);
      return result;
    }
    *address = *chunks.emplace_back(chunk).Take(bytes, stream);
    return CUDA_SUCCESS;
  }

  void TrimTo(size_t keep_bytes) {
    chunks.remove_if([&, reserved = ReservedBytes()](Chunk& chunk) mutable {
      if (reserved - chunk.pages.bytes < keep_bytes) return false;
      chunk.ForgetFreed();
      if (!chunk.blocks.empty()) return false;
      reserved -= chunk.pages.bytes;
      Release(chunk.pages);
      return true;
    });
  }

  static void Release(Pages& pages) {
    const RelaxedCapture relaxed;
    pages.Unmap();
    cuMemAddressFree(pages.address, pages.bytes);
  }

  size_t ReservedBytes() const {
    size_t bytes = 0;
    for (const Chunk& chunk : chunks) bytes += chunk.pages.bytes;
    return bytes;
  }

  size_t UsedBytes() const {
    size_t bytes = 0;
    for (const Chunk& chunk : chunks) {
      for (const auto& [address, block] : chunk.blocks) bytes += block.freed_on ? 0 : block.bytes;
    }
    return bytes;
  }

  CUdevice device = 0;
  std::list<Chunk> chunks = {};
  // All but the figures in use now. The high marks are as they were last set or raised.
  std::map<CUmemPool_attribute, cuuint64_t> attributes = {};
  bool destroyed = false;  // it lasts until its last block is freed
};

auto& pools = *new std::list<Pool>;
auto& default_pools = *new std::map<CUdevice, CUmemoryPool>;
auto& current_pools = *new std::map<CUdevice, CUmemoryPool>;

CUmemoryPool NewPool(CUdevice device) {
  return reinterpret_cast<CUmemoryPool>(&pools.emplace_back(Pool{device}));
}

template <typename Call>
CUresult WithPool(CUmemoryPool handle, Call call) {
  const std::lock_guard lock(memory_mutex);
  for (Pool& pool : pools) {
    if (reinterpret_cast<CUmemoryPool>(&pool) == handle && !pool.destroyed) return call(pool);
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult AfterSynchronizing(CUresult result) {
  const std::lock_guard lock(memory_mutex);
  for (Pool& pool : pools) pool.TrimTo(pool.attributes[CU_MEMPOOL_ATTR_RELEASE_THRESHOLD]);
  return result;
}

bool IsFlag(CUmemPool_attribute attribute) { return attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD; }

}  // namespace

std::optional<CUresult> FreeToPool(CUdeviceptr address, CUstream stream) {
  const std::lock_guard lock(memory_mutex);
  for (Pool& pool : pools) {
    for (Chunk& chunk : pool.chunks) {
      const auto found = chunk.blocks.find(address);
      if (found == chunk.blocks.end()) continue;
      if (found->second.freed_on || CapturedGraph(stream)) return CUDA_ERROR_INVALID_VALUE;
      found->second.freed_on = stream;
      found->second.last_use.Record(stream);
      if (pool.destroyed) pool.TrimTo(0);
      return CUDA_SUCCESS;
    }
  }
  return std::nullopt;
}

}  // namespace standin

using standin::Pool;
using standin::WithPool;

extern "C" {

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice device) {
  if (const CUresult result = cuDeviceGet(&device, device)) return result;
  const std::lock_guard lock(standin::memory_mutex);
  CUmemoryPool& made = standin::default_pools[device];
  if (made == nullptr) made = standin::NewPool(device);
  *pool = made;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  const std::lock_guard lock(standin::memory_mutex);
  *pool = standin::current_pools[device];
  return *pool != nullptr ? CUDA_SUCCESS : cuDeviceGetDefaultMemPool(pool, device);
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool handle) {
  return WithPool(handle, [&](const Pool& pool) {
    if (pool.device != device) return CUDA_ERROR_INVALID_VALUE;
    standin::current_pools[device] = handle;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE) {
    return static_cast<CUresult>(standin::ReportMissing("cuMemPoolCreate(host)"));
  }
  CUdevice device = 0;
  if (const CUresult result = cuDeviceGet(&device, properties->location.id)) return result;
  const std::lock_guard lock(standin::memory_mutex);
  *pool = standin::NewPool(device);
  return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool handle) {
  return WithPool(handle, [&](Pool& pool) {
    if (handle == standin::default_pools[pool.device]) return CUDA_ERROR_INVALID_VALUE;
    if (handle == standin::current_pools[pool.device]) standin::current_pools.erase(pool.device);
    pool.destroyed = true;
    pool.attributes.clear();
    pool.TrimTo(0);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool handle, size_t keep_bytes) {
  return WithPool(handle, [&](Pool& pool) {
    pool.TrimTo(keep_bytes);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return WithPool(handle, [&](Pool& pool) {
    pool.attributes[attribute] =
        standin::IsFlag(attribute) ? *static_cast<int*>(value) : *static_cast<cuuint64_t*>(value);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool handle, CUmemPool_attribute attribute, void* value) {
  return WithPool(handle, [&](Pool& pool) {
    cuuint64_t answer = pool.attributes[attribute];
    if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) answer = pool.ReservedBytes();
    if (attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) answer = pool.UsedBytes();
    if (standin::IsFlag(attribute)) {
      *static_cast<int*>(value) = static_cast<int>(answer);
    } else {
      *static_cast<cuuint64_t*>(value) = answer;
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool handle,
                                 CUstream stream) {
  return WithPool(handle, [&](Pool& pool) {
    *address = 0;
    if (bytes == 0) return CUDA_SUCCESS;
    if (bytes > SIZE_MAX / 2) return CUDA_ERROR_OUT_OF_MEMORY;
    if (CUgraph graph = standin::CapturedGraph(stream)) {
      return standin::AllocateInCapture(graph, pool.device, bytes, address);
    }
    const CUresult result = pool.Allocate(address, standin::RoundUp(bytes, 512), stream);
    const auto raise = [&](CUmemPool_attribute mark, cuuint64_t now) {
      pool.attributes[mark] = std::max(pool.attributes[mark], now);
    };
    raise(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, pool.ReservedBytes());
    raise(CU_MEMPOOL_ATTR_USED_MEM_HIGH, pool.UsedBytes());
    return result;
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  CUdevice device = 0;
  CUmemoryPool pool = nullptr;
  if (const CUresult result = cuStreamGetDevice(stream, &device)) return result;
  cuDeviceGetMemPool(&pool, device);
  return cuMemAllocFromPoolAsync(address, bytes, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  if (address == 0) return CUDA_SUCCESS;
  if (const auto result = standin::FreeToPool(address, stream)) return *result;
  if (const auto result = standin::FreeGraphMemory(address, stream)) return *result;
  const CUresult result = cuStreamSynchronize(stream);
  return result != CUDA_SUCCESS ? result : cuMemFree(address);
}

CUresult cuStreamSynchronize(CUstream stream) {
  return standin::AfterSynchronizing(STANDIN_SIMULATED(cuStreamSynchronize, 2000)(stream));
}

CUresult cuEventSynchronize(CUevent event) {
  return standin::AfterSynchronizing(STANDIN_SIMULATED(cuEventSynchronize, 2000)(event));
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  return standin::AfterSynchronizing(STANDIN_SIMULATED(cuCtxSynchronize, 13000)(context));
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }
}
