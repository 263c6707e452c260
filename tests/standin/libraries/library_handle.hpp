// What cuBLAS, cuDNN and cuRAND share. Their types are spelled out, since the wheels with their
// headers take a gigabyte. Each of them returns 0 for success.
#pragma once

#include "driver.hpp"

namespace standin {

struct LibraryHandle {
  CUstream stream = nullptr;
  void* workspace = nullptr;
  int math_mode = 0;
  int pointer_mode = 0;
};

// One kernel. It writes to its workspace, so that the simulator sees one that has gone too early.
int Compute(CUstream stream, void* workspace);
int Compute(const LibraryHandle* handle);

inline int CreateHandle(LibraryHandle** handle) {
  *handle = new LibraryHandle;
  return 0;
}

inline int DestroyHandle(const LibraryHandle* handle) {
  delete handle;
  return 0;
}

// Stores through a pointer and reports success, which is all that most of their calls do here.
template <typename Target, typename Value>
int Store(Target* target, Value value) {
  *target = value;
  return 0;
}

}  // namespace standin
