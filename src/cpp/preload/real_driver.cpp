#include "preload/real_driver.hpp"

#include <dlfcn.h>

namespace gpustream::preload {

// Sanitizers call dlsym before any constructor has run, so this needs none and takes no lock.
Dlsym NextDlsym() {
  static constinit std::atomic<void*> next = nullptr;
  if (next == nullptr) {
    // The symbol's first version is that of glibc's first port to the processor.
#if defined(__aarch64__)
    next = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
#else
    next = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
#endif
  }
  return reinterpret_cast<Dlsym>(next.load());
}

void* ExportedByDriver(const char* symbol) {
  static constinit std::atomic<void*> driver = nullptr;
  // The loader knows a library by its own name for itself, whatever path it was opened by.
  if (driver == nullptr) driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void* found = driver == nullptr ? nullptr : NextDlsym()(driver, symbol);
  if (found == nullptr) dlerror();  // or the program would take the failure for its own
  return found;
}

void* LookUpInDriver(const char* name, int version, cuuint64_t flags) {
  static constinit std::atomic<void*> look_up = nullptr;
  if (look_up == nullptr) look_up = ExportedByDriver("cuGetProcAddress");
  void* found = nullptr;
  if (look_up != nullptr) {
    reinterpret_cast<PFN_cuGetProcAddress_v11030>(look_up.load())(name, &found, version, flags);
  }
  return found;
}

void* Form::Find() {
  void* found = ExportedByDriver(symbol);
  return address = found != nullptr ? found : LookUpInDriver(name, version, flags);
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (is_pushed_) real::CtxPopCurrent(&popped);
}

CUcontext CurrentContext() {
  CUcontext context = nullptr;
  real::CtxGetCurrent(&context);
  return context;
}

CUcontext ContextOf(CUstream stream) {
  CUcontext context = nullptr;
  CUgreenCtx green = nullptr;
  // Drivers of CUDA 12.5 to 12.9 answer for a green context's stream only in the newer form.
  static constinit Function<PFN_cuStreamGetCtx_v12050> newer = {
      {"cuStreamGetCtx_v2", "cuStreamGetCtx", 12050}};
  if (real::StreamGetCtx(stream, &context) == CUDA_ERROR_NOT_SUPPORTED)
    newer(stream, &context, &green);
  return context;
}

CUdevice CurrentDevice() {
  CUdevice device = kNoDevice;
  return real::CtxGetDevice(&device) == CUDA_SUCCESS ? device : kNoDevice;
}

CUdevice DeviceOf(CUcontext context) {
  if (context == nullptr) return kNoDevice;
  const ContextScope scope(context == CurrentContext() ? nullptr : context);
  return CurrentDevice();
}

CUdevice DeviceAt(const CUmemLocation& location) {
  CUdevice device = kNoDevice;
  if (location.type != CU_MEM_LOCATION_TYPE_DEVICE) return kNoDevice;
  return real::DeviceGet(&device, location.id) == CUDA_SUCCESS ? device : kNoDevice;
}

CUcontext PrimaryContext(CUdevice device) {
  unsigned flags = 0;
  int is_active = 0;
  CUcontext context = nullptr;
  real::DevicePrimaryCtxGetState(device, &flags, &is_active);
  if (is_active == 0 || real::DevicePrimaryCtxRetain(&context, device) != CUDA_SUCCESS) return {};
  real::DevicePrimaryCtxRelease(device);
  return context;
}

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  real::StreamIsCapturing(stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace gpustream::preload
