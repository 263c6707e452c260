// NVRTC: every program compiles, to one character.
#include <cstring>

#include "library_handle.hpp"

using standin::Store;

extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = CUDA_VERSION / 1000;
  return Store(minor, CUDA_VERSION % 1000 / 10);
}

const char* nvrtcGetErrorString(int /*result*/) { return standin::DescribeMissing(); }
int nvrtcGetNumSupportedArchs(int* count) { return Store(count, 1); }
int nvrtcGetSupportedArchs(int* architectures) { return Store(architectures, 90); }
int nvrtcGetProgramLogSize(void* /*program*/, size_t* bytes) { return Store(bytes, 1); }
int nvrtcGetProgramLog(void* /*program*/, char* log) { return Store(log, '\0'); }
int nvrtcGetCUBINSize(void* /*program*/, size_t* bytes) { return Store(bytes, 2); }
int nvrtcGetPTXSize(void* program, size_t* bytes) { return nvrtcGetCUBINSize(program, bytes); }

int nvrtcGetCUBIN(void* /*program*/, char* code) {
  std::memcpy(code, " ", 2);
  return 0;
}

int nvrtcGetPTX(void* program, char* code) { return nvrtcGetCUBIN(program, code); }

int nvrtcGetLoweredName(void* /*program*/, const char* /*expression*/, const char** name) {
  return Store(name, "kernel");
}
}
