// More forms of copies and fills, made from the simulator's few.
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

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned word, size_t count, CUstream stream) {
  const auto byte = static_cast<unsigned char>(word);
  if (word != byte * 0x01010101U) {
    return static_cast<CUresult>(standin::ReportMissing("cuMemsetD32Async(unequal_bytes)"));
  }
  return cuMemsetD8Async(target, byte, count * sizeof word, stream);
}

CUresult cuMemsetD8(CUdeviceptr target, unsigned char byte, size_t count) {
  return cuMemsetD8Async(target, byte, count, nullptr);
}
}
