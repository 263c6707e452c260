#pragma once

#include <cuda.h>

#include <string>

namespace gpustream {

// False in a build that was made without NVTX's headers.
bool CanNameStreams() noexcept;

// Gives a stream the name that profilers show. Without a profiler it is a test of one pointer.
void NameForProfilers(CUstream stream, const std::string& name) noexcept;

}  // namespace gpustream
