#include "simulator.hpp"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <string>

#include "sim/control.hpp"

namespace standin {
namespace {

// A copy, since the library is one host and `simulate=` must still get a host of its own.
void* LoadSimulator() {
  const char* installed = std::getenv("STANDIN_SIMULATOR");
  const std::string copy = "/proc/self/fd/" + std::to_string(memfd_create("standin", MFD_CLOEXEC));
  if (installed != nullptr) std::ofstream(copy) << std::ifstream(installed).rdbuf();
  if (void* library = dlopen(copy.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  std::fprintf(stderr, "stand-in: STANDIN_SIMULATOR does not name the simulator: %s\n", dlerror());
  std::abort();
}

// A preloaded library may replace dlsym, and must not see how the driver works inside.
void* Export(const char* name) {
#ifdef __aarch64__
  constexpr const char* kFirstVersion = "GLIBC_2.17";
#else
  constexpr const char* kFirstVersion = "GLIBC_2.2.5";
#endif
  static void* const library = LoadSimulator();
  return reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", kFirstVersion))(library,
                                                                                       name);
}

std::mutex missed_mutex;
std::string& missed = *new std::string;
thread_local const char* last_missed = nullptr;

}  // namespace

CUresult LookUpSimulated(const char* name, void** function, int version, cuuint64_t flags,
                         CUdriverProcAddressQueryResult* status) {
  static const auto look_up =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(Export("cuGetProcAddress_v2"));
  return look_up(name, function, version, flags, status);
}

void* FindSimulated(const char* name, int version) {
  void* function = nullptr;
  void* stub = nullptr;  // what every unknown name resolves to
  LookUpSimulated(name, &function, version, 0, nullptr);
  LookUpSimulated("", &stub, version, 0, nullptr);
  return function == stub ? nullptr : function;
}

int ReportMissing(const char* name) {
  last_missed = name;
  const std::lock_guard lock(missed_mutex);
  if (const std::string line = std::string(name) + "\n"; missed.find(line) == std::string::npos) {
    std::fprintf(stderr, "the stand-in lacks %s\n", name);
    missed += line;
  }
  return CUDA_ERROR_NOT_SUPPORTED;
}

const char* DescribeMissing() {
  thread_local char text[200];
  if (last_missed == nullptr) return "operation not supported";
  std::snprintf(text, sizeof text, "the stand-in lacks %s", last_missed);
  return text;
}

}  // namespace standin

extern "C" {

const GpustreamSimControl* gpustream_sim_control() {
  return reinterpret_cast<decltype(&gpustream_sim_control)>(
      standin::Export("gpustream_sim_control"))();
}

// For C programs. Null stands for every stream, and holds nest.
void standin_hold(CUstream stream) { gpustream_sim_control()->hold(stream); }
void standin_release(CUstream stream) { gpustream_sim_control()->release(stream); }

// The functions that were missed since the last call, one a line.
const char* standin_take_missing() {
  static std::string& taken = *new std::string;
  const std::lock_guard lock(standin::missed_mutex);
  taken.clear();
  taken.swap(standin::missed);
  return taken.c_str();
}
}
