#include "stream/profiler.hpp"

// NVTX is headers alone, which the nvidia-nvtx wheel puts beside CUDA's.
#if __has_include(<nvtx3/nvToolsExtCuda.h>)
#include <nvtx3/nvToolsExtCuda.h>

bool gpustream::CanNameStreams() noexcept { return true; }

void gpustream::NameForProfilers(CUstream stream, const std::string& name) noexcept {
  nvtxNameCuStreamA(stream, name.c_str());
}
#else
bool gpustream::CanNameStreams() noexcept { return false; }

void gpustream::NameForProfilers(CUstream /*stream*/, const std::string& /*name*/) noexcept {}
#endif
