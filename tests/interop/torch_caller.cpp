// Calls the allocator callbacks as PyTorch does: from C++, where their exceptions can be caught.
#include <cstddef>
#include <cstdio>
#include <exception>

using Allocate = void* (*)(std::size_t, int, void*);
using Free = void (*)(void*, std::size_t, int, void*);

extern "C" void* call(Allocate allocate, std::size_t nbytes, int gpu, void* stream, char* error,
                      std::size_t room) {
  try {
    return allocate(nbytes, gpu, stream);
  } catch (const std::exception& thrown) {
    std::snprintf(error, room, "%s", thrown.what());
    return nullptr;
  }
}
