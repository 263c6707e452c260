// The copies and fills that wait, made from the simulator's, which do not.
#include "simulator.hpp"

namespace standin {
namespace {

CUresult Finished(CUresult queued) {
  return queued != CUDA_SUCCESS ? queued : STANDIN_SIMULATED(cuStreamSynchronize, 2000)(nullptr);
}

}  // namespace
}  // namespace standin

using standin::Finished;

extern "C" {

CUresult cuMemcpy(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  return Finished(cuMemcpyAsync(target, source, bytes, nullptr));
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return Finished(cuMemcpyHtoDAsync(target, source, bytes, nullptr));
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return Finished(cuMemcpyDtoHAsync(target, source, bytes, nullptr));
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoDAsync(target, source, bytes, nullptr);
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char byte, size_t count) {
  return cuMemsetD8Async(target, byte, count, nullptr);
}
}
