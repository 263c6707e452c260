// cuBLAS, cuBLASLt and cuRAND: handles that remember their stream and workspace.
#include <cstring>

#include "library_handle.hpp"
#include "runtime.hpp"

namespace standin {

int Compute(CUstream stream, void* workspace) {
  constexpr int kExecutionFailed = 13;
  CUresult result = EnsureContext();
  if (result == CUDA_SUCCESS && workspace != nullptr) {
    result = cuMemsetD8Async(reinterpret_cast<CUdeviceptr>(workspace), 0, 1, stream);
  }
  if (result == CUDA_SUCCESS) {
    result = cuLaunchKernel(AnyKernel(), 1, 1, 1, 256, 1, 1, 0, stream, nullptr, nullptr);
  }
  return result == CUDA_SUCCESS ? 0 : kExecutionFailed;
}

int Compute(const LibraryHandle* handle) { return Compute(handle->stream, handle->workspace); }

}  // namespace standin

using standin::LibraryHandle;
using standin::Store;

extern "C" {

int cublasCreate_v2(LibraryHandle** handle) { return standin::CreateHandle(handle); }
int cublasDestroy_v2(LibraryHandle* handle) { return standin::DestroyHandle(handle); }
int cublasGetVersion_v2(LibraryHandle*, int* version) { return Store(version, 130100); }

int cublasSetStream_v2(LibraryHandle* handle, CUstream stream) {
  handle->workspace = nullptr;  // as its documentation says
  return Store(&handle->stream, stream);
}

int cublasGetStream_v2(LibraryHandle* handle, CUstream* stream) {
  return Store(stream, handle->stream);
}

int cublasSetWorkspace_v2(LibraryHandle* handle, void* workspace, size_t size) {
  return Store(&handle->workspace, size > 0 ? workspace : nullptr);
}

int cublasSetMathMode(LibraryHandle* handle, int mode) { return Store(&handle->math_mode, mode); }
int cublasGetMathMode(LibraryHandle* handle, int* mode) { return Store(mode, handle->math_mode); }

int cublasSetPointerMode_v2(LibraryHandle* handle, int mode) {
  return Store(&handle->pointer_mode, mode);
}

int cublasGetPointerMode_v2(LibraryHandle* handle, int* mode) {
  return Store(mode, handle->pointer_mode);
}

size_t cublasLtGetVersion() { return 130100; }
int cublasLtCreate(LibraryHandle** handle) { return standin::CreateHandle(handle); }
int cublasLtDestroy(LibraryHandle* handle) { return standin::DestroyHandle(handle); }

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*operation*/, void* /*a*/, void* /*b*/,
                                   void* /*c*/, void* /*d*/, void* /*preference*/, int /*room*/,
                                   void* results, int* count) {
  constexpr size_t kResultBytes = 96;  // cublasLtMatmulHeuristicResult_t
  std::memset(results, 0, kResultBytes);
  return Store(count, 1);
}

int cublasLtMatmul(void* /*handle*/, void* /*operation*/, void* /*alpha*/, void* /*a*/,
                   void* /*a_layout*/, void* /*b*/, void* /*b_layout*/, void* /*beta*/, void* /*c*/,
                   void* /*c_layout*/, void* /*d*/, void* /*d_layout*/, void* /*algorithm*/,
                   void* workspace, size_t workspace_bytes, CUstream stream) {
  return standin::Compute(stream, workspace_bytes > 0 ? workspace : nullptr);
}

int curandCreateGenerator(LibraryHandle** handle, int /*type*/) {
  return standin::CreateHandle(handle);
}

int curandDestroyGenerator(LibraryHandle* handle) { return standin::DestroyHandle(handle); }

int curandSetStream(LibraryHandle* handle, CUstream stream) {
  return Store(&handle->stream, stream);
}
}
