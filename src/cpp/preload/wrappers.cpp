// The three ways by which a program finds a driver function, each of which gives it our wrapper:
// linking against the driver, dlsym, and cuGetProcAddress, which is what NVIDIA's runtime uses.
#include <dlfcn.h>

#include <cstring>
#include <string>

#include "preload/process.hpp"
#include "preload/wrapped_calls.hpp"

// cuda.h turns these names into those of their newest forms, and the older ones are wrapped too.
#undef cuCtxDestroy
#undef cuDevicePrimaryCtxRelease
#undef cuDevicePrimaryCtxReset
#undef cuGetProcAddress
#undef cuGraphAddNode
#undef cuStreamDestroy

namespace gpustream::preload {
namespace {

using Handle = CUmemGenericAllocationHandle;
using Flags = unsigned long long;

constexpr cuuint64_t kLegacy = CU_GET_PROC_ADDRESS_LEGACY_STREAM;
constexpr cuuint64_t kPerThread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;

CUresult Substitute(Call call, const char* name, void** found, int version, cuuint64_t flags);

}  // namespace

// `meant` turns a null stream into the default stream that this form means by it.
#define GPUSTREAM_WRAP(symbol, name, version, stream_flag, parameters, arguments, body)      \
  static constinit Function<CUresult(*) parameters> real_##symbol = {                        \
      {#symbol, name, version, stream_flag}};                                                \
  extern "C" [[gnu::visibility("default")]] CUresult symbol parameters {                     \
    const auto call = [&] { return real_##symbol arguments; };                               \
    [[maybe_unused]] const auto meant = [](CUstream given) {                                 \
      return given == nullptr && (stream_flag) == kPerThread ? CU_STREAM_PER_THREAD : given; \
    };                                                                                       \
    Process* const process = Process::Current();                                             \
    return process == nullptr ? call() : body;                                               \
  }
#define GPUSTREAM_PLAIN(name, suffix, version, ...) \
  GPUSTREAM_WRAP(cu##name##suffix, "cu" #name, version, kLegacy, __VA_ARGS__)
#define GPUSTREAM_STREAM(name, suffix, version, per_thread_version, ...)                           \
  GPUSTREAM_WRAP(cu##name##suffix##_ptsz, "cu" #name, per_thread_version, kPerThread, __VA_ARGS__) \
  GPUSTREAM_PLAIN(name, suffix, version, __VA_ARGS__)
GPUSTREAM_WRAPPED_CALLS(GPUSTREAM_PLAIN, GPUSTREAM_STREAM)
#undef GPUSTREAM_WRAP

namespace {

struct Wrapper {
  Form* form;
  void* function;
};

// The per-thread form of a function comes before its legacy form.
#define GPUSTREAM_WRAP(symbol, ...) {&real_##symbol, reinterpret_cast<void*>(&preload::symbol)},
const Wrapper kWrappers[] = {GPUSTREAM_WRAPPED_CALLS(GPUSTREAM_PLAIN, GPUSTREAM_STREAM)};

// The version and flags that a program gives select a form in ways that only the driver knows. So
// the driver answers first, and the form is ours if it gives the same answer for our version.
CUresult Substitute(Call call, const char* name, void** found, int version, cuuint64_t flags) {
  const CUresult result = call();
  if (result != CUDA_SUCCESS || *found == nullptr) return result;
  bool is_wrapped = false;
  for (const auto& [form, function] : kWrappers) {
    if (std::strcmp(form->name, name) != 0) continue;
    is_wrapped = true;
    if (*found == LookUpInDriver(name, form->version, form->flags) ||
        (form->flags == kLegacy && *found == LookUpInDriver(name, form->version, flags))) {
      *found = function;
      return result;
    }
  }
  if (is_wrapped && version > CUDA_VERSION) {
    Say(std::string(name) + " has a form in CUDA " + std::to_string(version) +
        " that this release does not know. Calls to it are neither counted nor paced.");
  }
  return result;
}

const Wrapper* WrapperOf(const char* symbol) {
  if (symbol == nullptr || symbol[0] != 'c' || symbol[1] != 'u') return nullptr;
  for (const Wrapper& wrapper : kWrappers) {
    if (std::strcmp(wrapper.form->symbol, symbol) == 0) return &wrapper;
  }
  return nullptr;
}

void* FindWrapped(void* library, const Wrapper& wrapper) {
  const char* symbol = wrapper.form->symbol;
  void* drivers = ExportedByDriver(symbol);
  void* found = NextDlsym()(library, symbol);
  // A program that asks whether there is a driver must not be told yes on our account.
  if (found == wrapper.function && drivers == nullptr) found = NextDlsym()(RTLD_NEXT, symbol);
  // Another library's function of that name, such as a stub's or a profiler's, is left alone.
  return found != nullptr && found == drivers && Process::IsInJob() ? wrapper.function : found;
}

}  // namespace
}  // namespace gpustream::preload

extern "C" [[gnu::visibility("default")]] void* dlsym(void* library, const char* symbol) noexcept {
  using namespace gpustream::preload;
  const Wrapper* wrapper = library == RTLD_NEXT ? nullptr : WrapperOf(symbol);
  if (wrapper != nullptr) return FindWrapped(library, *wrapper);
  // This must be a jump and not a call: glibc finds out who is asking from the return address.
  return NextDlsym()(library, symbol);
}
