// As NVIDIA's runtime does, this opens the driver at first use, takes one function with dlsym, and
// asks cuGetProcAddress for all the others at once.
#include "driver.hpp"

#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "generated.hpp"

namespace standin {
namespace {

PFN_cuGetProcAddress_v12000 OpenDriver() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) {
    std::fprintf(stderr, "stand-in: %s\n", dlerror());
    std::abort();
  }
  const auto first =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(driver, "cuGetProcAddress_v2"));
  void* function = nullptr;
  first("", &function, 0, 0, nullptr);  // NVIDIA's first look-up has no name either
  first("cuGetProcAddress", &function, 12000, 0, nullptr);
  return reinterpret_cast<PFN_cuGetProcAddress_v12000>(function);
}

std::vector<void*> LookUpAll() {
  const auto look_up = OpenDriver();
  std::vector<void*> functions;
  for (const DriverCall* call = kDriverCalls; call->name != nullptr; ++call) {
    look_up(call->name, &functions.emplace_back(), call->version, 0, nullptr);
  }
  return functions;
}

}  // namespace

void* DriverFunction(int index) {
  static const auto& functions = *new std::vector(LookUpAll());
  return functions[index];
}

int ReportMissing(const char* name) {
  void* report = nullptr;
  cuGetProcAddress("standin_report_missing", &report, 12000, 0, nullptr);
  return reinterpret_cast<decltype(&ReportMissing)>(report)(name);
}

const char* DescribeMissing() {
  const char* text = nullptr;
  cuGetErrorString(CUDA_ERROR_NOT_SUPPORTED, &text);
  return text;
}

CUfunction AnyKernel() {
  static CUkernel kernel = [] {
    CUlibrary library = nullptr;
    CUkernel found = nullptr;
    cuLibraryLoadData(&library, "", nullptr, nullptr, 0, nullptr, nullptr, 0);
    cuLibraryGetKernel(&found, library, "kernel");
    return found;
  }();
  return reinterpret_cast<CUfunction>(kernel);
}

}  // namespace standin
