// A profiler, as NVTX loads one. It prints each name that a stream is given.
#include <cstdio>

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExtCuda.h>

namespace {

void PrintName(CUstream stream, const char* name) {
  std::printf("%p %s\n", static_cast<void*>(stream), name);
  std::fflush(stdout);
}

}  // namespace

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CUDA, &functions, &count) == 0) return 0;
  *functions[NVTX_CBID_CUDA_NameCuStreamA] = reinterpret_cast<NvtxFunctionPointer>(PrintName);
  return 1;
}
