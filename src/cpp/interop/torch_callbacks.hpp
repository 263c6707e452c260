// The C functions behind torch.cuda.memory.CUDAPluggableAllocator. PyTorch calls them from any
// thread, with or without the GIL, under its own locks, and after the interpreter has gone.
#pragma once

#include <cuda.h>

#include <cstddef>

#pragma GCC visibility push(default)
extern "C" {

// For the process's allocator, where its own cannot be hooked.
// PyTorch does not check for null, so failure is a C++ exception.
void* gpustream_torch_allocate(std::size_t nbytes, int gpu, CUstream stream);
// For a MemPool, which takes null to mean that memory ran out.
void* gpustream_torch_allocate_segment(std::size_t nbytes, int gpu, CUstream stream);
void gpustream_torch_free(void* pointer, std::size_t nbytes, int gpu, CUstream stream) noexcept;
// PyTorch also passes memory that it did not allocate.
void gpustream_torch_record_stream(void* pointer, CUstream stream);
void gpustream_torch_empty_cache();
}
#pragma GCC visibility pop
