// Further references to what cuMemCreate made: retained handles and exported files. The simulator
// knows one handle, which is released here when the last reference and the last mapping have gone.
#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdint>
#include <map>

#include "memory.hpp"

namespace standin {
namespace {

using Handle = CUmemGenericAllocationHandle;

struct Physical {
  CUmemAllocationProp properties;
  int handles = 1;
  int other_references = 0;  // mappings and exported files
};

struct Mapped {
  size_t bytes;
  Handle handle;
};

auto& physicals = *new std::map<Handle, Physical>;
auto& mappings = *new std::map<CUdeviceptr, Mapped>;
// An exported file is one end of a pipe. The other end, kept here, tells when all copies are
// closed.
auto& exports = *new std::map<int, Handle>;

bool IsHeld(Handle handle) { return physicals.contains(handle) && physicals[handle].handles > 0; }

CUresult ReleaseIfUnused(Handle handle) {
  const Physical& physical = physicals[handle];
  if (physical.handles + physical.other_references > 0) return CUDA_SUCCESS;
  physicals.erase(handle);
  return STANDIN_SIMULATED(cuMemRelease, 10020)(handle);
}

void DropReference(Handle handle) {
  --physicals[handle].other_references;
  ReleaseIfUnused(handle);
}

ino_t Inode(int file) {
  struct stat identity{};
  fstat(file, &identity);
  return identity.st_ino;
}

}  // namespace

void NoticeClosedExports() {
  const std::lock_guard lock(memory_mutex);
  std::erase_if(exports, [](const auto& entry) {
    pollfd end{entry.first, 0, 0};
    if (poll(&end, 1, 0) != 1) return false;
    const RelaxedCapture relaxed;
    close(entry.first);
    DropReference(entry.second);
    return true;
  });
}

}  // namespace standin

using standin::Handle;
using standin::IsHeld;
using standin::mappings;
using standin::memory_mutex;
using standin::physicals;

extern "C" {

CUresult cuMemCreate(Handle* handle, size_t bytes, const CUmemAllocationProp* properties,
                     unsigned long long flags) {
  const std::lock_guard lock(memory_mutex);
  standin::NoticeClosedExports();
  const CUresult result = STANDIN_SIMULATED(cuMemCreate, 10020)(handle, bytes, properties, flags);
  if (result == CUDA_SUCCESS) physicals[*handle] = {*properties};
  return result;
}

// In this call and the next, the simulator gets a null handle for a stale one, and reports it.
CUresult cuMemRelease(Handle handle) {
  const std::lock_guard lock(memory_mutex);
  if (!IsHeld(handle)) return STANDIN_SIMULATED(cuMemRelease, 10020)(0);
  --physicals[handle].handles;
  return standin::ReleaseIfUnused(handle);
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, Handle handle,
                  unsigned long long flags) {
  const std::lock_guard lock(memory_mutex);
  const CUresult result = STANDIN_SIMULATED(cuMemMap, 10020)(address, bytes, offset,
                                                             IsHeld(handle) ? handle : 0, flags);
  if (result != CUDA_SUCCESS) return result;
  mappings[address] = {bytes, handle};
  ++physicals[handle].other_references;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(memory_mutex);
  if (const CUresult result = STANDIN_SIMULATED(cuMemUnmap, 10020)(address, bytes)) return result;
  standin::DropReference(mappings.extract(address).mapped().handle);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(Handle* handle, void* pointer) {
  const std::lock_guard lock(memory_mutex);
  for (const auto& [address, mapped] : mappings) {
    if (reinterpret_cast<CUdeviceptr>(pointer) - address >= mapped.bytes) continue;
    *handle = mapped.handle;
    ++physicals[*handle].handles;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp* properties, Handle handle) {
  const std::lock_guard lock(memory_mutex);
  if (!IsHeld(handle)) return CUDA_ERROR_INVALID_VALUE;
  *properties = physicals[handle].properties;
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* file, Handle handle, CUmemAllocationHandleType type,
                                      unsigned long long /*flags*/) {
  const std::lock_guard lock(memory_mutex);
  if (!IsHeld(handle) || type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
      (physicals[handle].properties.requestedHandleTypes & type) == 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return CUDA_ERROR_OPERATING_SYSTEM;
  standin::exports[ends[0]] = handle;
  ++physicals[handle].other_references;
  *static_cast<int*>(file) = ends[1];
  return CUDA_SUCCESS;
}

// Only the process that exported a file can import it.
CUresult cuMemImportFromShareableHandle(Handle* handle, void* file, CUmemAllocationHandleType) {
  const std::lock_guard lock(memory_mutex);
  const ino_t inode = standin::Inode(static_cast<int>(reinterpret_cast<std::intptr_t>(file)));
  for (const auto& [end, exported] : standin::exports) {
    if (standin::Inode(end) != inode) continue;
    *handle = exported;
    ++physicals[exported].handles;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}
}
