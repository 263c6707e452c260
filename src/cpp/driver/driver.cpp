#include "driver/driver.hpp"

#include <dlfcn.h>

#include <map>
#include <mutex>

namespace gpustream {
namespace {

constexpr const char* kLookup = "cuGetProcAddress_v2";

const char* AdviceOnStartUp(CUresult code) {
  switch (code) {
    case CUDA_ERROR_NO_DEVICE:
      return "the NVIDIA driver is installed but sees no GPU. Check nvidia-smi and "
             "CUDA_VISIBLE_DEVICES; start a container with --gpus.";
    case CUDA_ERROR_NOT_INITIALIZED:
      return "the NVIDIA driver could not start, most likely because this process was forked after "
             "another library began to use the GPU. Start workers with multiprocessing's \"spawn\" "
             "or \"forkserver\" method.";
    case CUDA_ERROR_STUB_LIBRARY:
      return "libcuda.so.1 is the CUDA toolkit's link stub, not a driver. Take the toolkit's "
             "stubs directory off LD_LIBRARY_PATH, and install the NVIDIA driver if it is missing.";
    case CUDA_ERROR_SYSTEM_NOT_READY:
      return "the GPU system is not ready. On an NVSwitch machine, start nvidia-fabricmanager.";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
      return "libcuda.so.1 and the NVIDIA kernel module have different versions. After a driver "
             "upgrade, reboot or reload the module.";
    case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
      return "this GPU cannot use CUDA's forward-compatibility libraries. Take the cuda/compat "
             "directory off the library path, or upgrade the driver.";
    default:
      return "the NVIDIA driver could not start. Check that nvidia-smi works and that the "
             "nvidia_uvm module is loaded.";
  }
}

void CheckStartUp(CUresult code, const char* call) {
  if (code == CUDA_SUCCESS) return;
  throw NoDriverError(
      std::string(AdviceOnStartUp(code)) + " (" + call + " returned " + std::to_string(code) + ")",
      code, call);
}

[[noreturn]] void ThrowTooOld(const std::string& evidence, const char* call) {
  throw NoDriverError("the NVIDIA driver is too old: " + evidence +
                          ". Upgrade to release 525 or later, which has CUDA " +
                          VersionText(Driver::kOldestVersion) + ".",
                      CUDA_ERROR_NOT_SUPPORTED, call);
}

template <typename Function>
Function FindSymbol(void* library, const char* name) {
  // Under `gpustream run` a Runtime counts against the job by its devices' limits. So it goes round
  // the preloaded library, which would count its pages again and hide the size of the card.
  static const auto unwrapped =
      reinterpret_cast<decltype(&dlsym)>(dlsym(RTLD_DEFAULT, "gpustream_unwrapped_dlsym"));
  return reinterpret_cast<Function>((unwrapped != nullptr ? unwrapped : dlsym)(library, name));
}

void* OpenLibrary(const std::string& name) {
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library != nullptr) return library;
  throw NoDriverError(std::string("no NVIDIA driver was found (") + dlerror() +
                          "). Install the driver, or start the container with --gpus. To try "
                          "gpustream without a GPU, simulate one: --simulate h100-80gb, or "
                          "simulate=\"h100-80gb\" in Python.",
                      CUDA_ERROR_NOT_FOUND, "dlopen");
}

// By symbol, because drivers too old for the lookup function must be able to answer.
int ReadVersion(void* library) {
  constexpr const char* kCall = "cuDriverGetVersion";
  const auto get_version = FindSymbol<PFN_cuDriverGetVersion_v2020>(library, kCall);
  if (get_version == nullptr) ThrowTooOld(std::string("it has no ") + kCall, kCall);
  int version = 0;
  CheckStartUp(get_version(&version), kCall);
  if (version < Driver::kOldestVersion) ThrowTooOld("it has CUDA " + VersionText(version), kCall);
  return version;
}

}  // namespace

const Driver& Driver::Load(const std::string& library) {
  struct Loaded {
    std::mutex mutex;
    std::map<std::string, const Driver*> drivers;
  };
  RefuseInForkedChild();
  static Loaded& loaded = *new Loaded;
  const std::lock_guard lock(loaded.mutex);
  const Driver*& driver = loaded.drivers[library];
  if (driver == nullptr) driver = new Driver(library);
  return *driver;
}

bool Driver::IsDormant() {
  void* library = InForkedChild() ? nullptr : dlopen(kSystemLibrary, RTLD_NOW | RTLD_LOCAL);
  const auto lookup =
      library == nullptr ? nullptr : FindSymbol<PFN_cuGetProcAddress_v12000>(library, kLookup);
  void* get_count = nullptr;
  int count = 0;
  return lookup != nullptr &&
         lookup("cuDeviceGetCount", &get_count, 2000, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr) ==
             CUDA_SUCCESS &&
         get_count != nullptr &&
         reinterpret_cast<PFN_cuDeviceGetCount_v2000>(get_count)(&count) ==
             CUDA_ERROR_NOT_INITIALIZED;
}

Driver::Driver(const std::string& library) {
  void* handle = OpenLibrary(library);
  version_ = ReadVersion(handle);

  const auto lookup = FindSymbol<PFN_cuGetProcAddress_v12000>(handle, kLookup);
  if (lookup == nullptr) ThrowTooOld(std::string("it has no ") + kLookup, kLookup);

  const auto resolve = [&](auto& entry, int abi, bool required) {
    void* address = nullptr;  // stays null, with success, for a name that the driver lacks
    if (abi <= version_) {
      CheckStartUp(lookup(entry.name_, &address, abi, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr),
                   kLookup);
    }
    if (required && address == nullptr) {
      ThrowTooOld(std::string("it has no ") + entry.name_, kLookup);
    }
    entry.function_ = reinterpret_cast<decltype(entry.function_)>(address);
  };
#define GPUSTREAM_REQUIRE(name, abi) resolve(name, abi, true);
#define GPUSTREAM_WANT(name, abi) resolve(name, abi, false);
  GPUSTREAM_REQUIRED_ENTRY_POINTS(GPUSTREAM_REQUIRE)
  GPUSTREAM_OPTIONAL_ENTRY_POINTS(GPUSTREAM_WANT)
#undef GPUSTREAM_REQUIRE
#undef GPUSTREAM_WANT

  CheckStartUp(Init.Try(0), "cuInit");
  WatchForForks();
  int count = 0;
  DeviceGetCount(&count);
  if (count == 0) CheckStartUp(CUDA_ERROR_NO_DEVICE, "cuDeviceGetCount");
}

void ThrowDriverError(const Driver& driver, CUresult code, const char* call) {
  RefuseInForkedChild();
  std::string message = std::string(call) + " failed with ";
  const char* text = nullptr;
  if (driver.GetErrorName.Try(code, &text) == CUDA_SUCCESS) message += std::string(text) + " ";
  message += "(" + std::to_string(code) + ")";
  if (driver.GetErrorString.Try(code, &text) == CUDA_SUCCESS) message += std::string(": ") + text;
  if (IsSticky(code)) {
    message +=
        ". The cause is earlier work on this GPU, on any virtual device; CUDA is unusable until "
        "the process restarts.";
  }
  throw DriverError(message, code, call);
}

std::string VersionText(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

}  // namespace gpustream
