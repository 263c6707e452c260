// The driver behind the wrappers. This library never loads it: the program does.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <atomic>

namespace gpustream::preload {

// The dlsym that ours hides.
using Dlsym = void* (*)(void*, const char*) noexcept;
Dlsym NextDlsym();

// Both give null if the driver is not loaded or has no such function.
void* ExportedByDriver(const char* symbol);
void* LookUpInDriver(const char* name, int version, cuuint64_t flags);

// One form of a function: the symbol that the driver exports, and what cuGetProcAddress takes.
struct Form {
  const char* symbol;
  const char* name;
  int version;
  cuuint64_t flags = CU_GET_PROC_ADDRESS_LEGACY_STREAM;
  std::atomic<void*> address = nullptr;

  void* Find();
};

template <typename Pointer>
struct Function;

template <typename... Arguments>
struct Function<CUresult (*)(Arguments...)> : Form {
  CUresult operator()(Arguments... arguments) {
    void* found = address.load(std::memory_order_relaxed);
    if (found == nullptr) found = Find();
    if (found == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
    return reinterpret_cast<CUresult (*)(Arguments...)>(found)(arguments...);
  }
};

// The calls that this library makes for itself.
namespace real {
#define GPUSTREAM_REAL(name, suffix, version)                   \
  inline constinit Function<PFN_cu##name##_v##version> name = { \
      {"cu" #name suffix, "cu" #name, version}};
GPUSTREAM_REAL(CtxGetCurrent, "", 4000)
GPUSTREAM_REAL(CtxGetDevice, "", 2000)
GPUSTREAM_REAL(CtxPopCurrent, "_v2", 4000)
GPUSTREAM_REAL(CtxPushCurrent, "_v2", 4000)
GPUSTREAM_REAL(DeviceGet, "", 2000)
GPUSTREAM_REAL(DeviceGetAttribute, "", 2000)
GPUSTREAM_REAL(DeviceGetDefaultMemPool, "", 11020)
GPUSTREAM_REAL(DeviceGetGraphMemAttribute, "", 11040)
GPUSTREAM_REAL(DeviceGetMemPool, "", 11020)
GPUSTREAM_REAL(DeviceGetName, "", 2000)
GPUSTREAM_REAL(DeviceGetUuid, "_v2", 11040)
GPUSTREAM_REAL(DeviceGraphMemTrim, "", 11040)
GPUSTREAM_REAL(DevicePrimaryCtxGetState, "", 7000)
GPUSTREAM_REAL(DevicePrimaryCtxRelease, "_v2", 11000)
GPUSTREAM_REAL(DevicePrimaryCtxRetain, "", 7000)
GPUSTREAM_REAL(DeviceTotalMem, "_v2", 3020)
GPUSTREAM_REAL(EventCreate, "", 2000)
GPUSTREAM_REAL(EventDestroy, "_v2", 4000)
GPUSTREAM_REAL(EventQuery, "", 2000)
GPUSTREAM_REAL(EventRecord, "", 2000)
GPUSTREAM_REAL(GraphUpload, "", 11010)
GPUSTREAM_REAL(MemFree, "_v2", 3020)
GPUSTREAM_REAL(MemFreeAsync, "", 11020)
GPUSTREAM_REAL(MemGetInfo, "_v2", 3020)
GPUSTREAM_REAL(MemPoolGetAttribute, "", 11020)
GPUSTREAM_REAL(MemPoolTrimTo, "", 11020)
GPUSTREAM_REAL(StreamGetCtx, "", 9020)
GPUSTREAM_REAL(StreamIsCapturing, "", 10000)
GPUSTREAM_REAL(StreamQuery, "", 2000)
GPUSTREAM_REAL(StreamSynchronize, "", 2000)
GPUSTREAM_REAL(ThreadExchangeStreamCaptureMode, "", 10010)
#undef GPUSTREAM_REAL
}  // namespace real

// The program's own call, with its arguments bound. It refers to a function that outlives it.
class Call {
 public:
  template <typename Bound>
  Call(const Bound& bound) noexcept
      : bound_(&bound), run_([](const void* it) { return (*static_cast<const Bound*>(it))(); }) {}
  CUresult operator()() const { return run_(bound_); }

 private:
  const void* bound_;
  CUresult (*run_)(const void*);
};

// Makes a context current for a while. A null one changes nothing.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context)
      : is_pushed_(context != nullptr && real::CtxPushCurrent(context) == CUDA_SUCCESS) {}
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

 private:
  bool is_pushed_;
};

// Without it, our queries would ruin a capture that another thread has begun in global mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { real::ThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { real::ThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Each gives null or kNoDevice if the driver cannot say. The program's call then says why.
inline constexpr CUdevice kNoDevice = -1;
CUcontext CurrentContext();
CUcontext ContextOf(CUstream stream);
CUdevice CurrentDevice();
CUdevice DeviceOf(CUcontext context);
CUdevice DeviceAt(const CUmemLocation& location);
// Null unless it is active. It is never created here, since a context takes hundreds of MiB.
CUcontext PrimaryContext(CUdevice device);

bool IsCapturing(CUstream stream);

}  // namespace gpustream::preload
