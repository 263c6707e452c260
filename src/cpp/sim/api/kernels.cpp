// Libraries and launches. No PTX is executed: gpustream's own kernels are known by name.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <locale>
#include <sstream>

#include "sim/api/api.hpp"

namespace gpustream::sim {
namespace {

// The newest PTX that every driver from 12.0 on compiles.
constexpr double kNewestPtxVersion = 8.0;
constexpr Nanoseconds kLongestGroupNs = 3600'000'000'000;

// Reads the directives and the kernels' signatures, and returns what is wrong with them.
std::string ParsePtx(std::string text, Library& library) {
  if (std::ranges::any_of(text, [](unsigned char letter) { return letter > 127; })) {
    return "the PTX has a character that is not ASCII";
  }
  std::ranges::replace_if(text, [](char letter) { return std::strchr("(),", letter); }, ' ');
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  double version = 0;
  int target = 0;
  bool in_signature = false;
  for (std::string word; words >> word;) {
    if (word.starts_with("//")) {
      std::getline(words, word);
    } else if (word == ".version") {
      words >> version;
    } else if (word == ".target" && words >> word && word.starts_with("sm_")) {
      std::istringstream(word.substr(3)) >> target;
    } else if (word == ".entry" && words >> word) {
      library.kernels.push_back(std::make_shared<Kernel>(Kernel{word, {}, target}));
      in_signature = true;
    } else if (word == ".param" && in_signature && words >> word) {
      library.kernels.back()->parameter_bytes.push_back(word.ends_with("64") ? 8 : 4);
    } else if (word.starts_with('{')) {
      in_signature = false;
    }
  }
  if (version == 0 || target == 0) return "the PTX lacks .version or .target";
  return version > kNewestPtxVersion ? "the PTX version is too new" : "";
}

void WriteErrorLog(const std::string& message, const CUjit_option* options, void** values,
                   unsigned count) {
  char* log = nullptr;
  std::size_t size = 0;
  for (unsigned i = 0; i < count; ++i) {
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) log = static_cast<char*>(values[i]);
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) size = AsNumber(values[i]);
  }
  if (log != nullptr) std::snprintf(log, size, "%s", message.c_str());
}

std::vector<std::uint64_t> ReadArguments(const Kernel& kernel, void** parameters,
                                         const std::vector<unsigned>& modelled_bytes) {
  Require(kernel.parameter_bytes == modelled_bytes,
          "the kernel's parameters in the PTX are not those that the simulator models");
  Require(parameters != nullptr, "the kernel's arguments are missing");
  std::vector<std::uint64_t> arguments(modelled_bytes.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    Require(parameters[i] != nullptr, "a pointer to an argument is null");
    std::memcpy(&arguments[i], parameters[i], modelled_bytes[i]);
  }
  return arguments;
}

Nanoseconds GroupDuration(std::uint64_t duration_ns) {
  Require(duration_ns <= kLongestGroupNs, "a thread group would last for more than an hour");
  return std::max<Nanoseconds>(1, static_cast<Nanoseconds>(duration_ns));
}

// A kernel's bad access is found as it runs, so the launch succeeds and later calls fail.
bool Touch(Operation& launch, const Gpu& gpu, Range range, std::uint64_t alignment, bool write) {
  Host& host = TheHost();
  launch.touches.push_back(range);
  try {
    host.memory.CheckAccess(range, gpu, write);
    if (range.address % alignment == 0) return true;
    host.Report(Hex(range.address) + " is misaligned");
    host.SetStickyError(CUDA_ERROR_MISALIGNED_ADDRESS);
  } catch (const Refusal& refusal) {
    host.Report(refusal.violation);
    host.SetStickyError(CUDA_ERROR_ILLEGAL_ADDRESS);
  }
  return false;
}

// Each model completes `launch`, or returns false if the kernel faults.
bool ModelSpin(const Kernel& kernel, void** parameters, Operation& launch) {
  launch.duration_ns = GroupDuration(ReadArguments(kernel, parameters, {8})[0]);
  return true;
}

bool ModelBandwidth(const Kernel& kernel, void** parameters, const Gpu& gpu, Operation& launch) {
  const auto arguments = ReadArguments(kernel, parameters, {8, 8, 8, 4});
  const std::uint64_t group_bytes = arguments[3];
  const Range target{arguments[0], std::min(arguments[2], launch.thread_groups * group_bytes)};
  const Range source{arguments[1], target.size};
  Require(target.size > 0 && !target.Overlaps(source), "the ranges are empty or overlap");
  // Each slot has an equal share of the bandwidth, and every byte is both read and written.
  const std::uint64_t slots = gpu.description.sm_count * gpu.ThreadsPerSm() / kThreadsPerSlot;
  launch.duration_ns = GroupDuration(2 * group_bytes * slots / kDeviceBytesPerNs);
  launch.effect = [=] { TheHost().memory.Copy(target.address, source); };
  return Touch(launch, gpu, target, 16, true) && Touch(launch, gpu, source, 16, false);
}

bool ModelRecordSmIds(const Kernel& kernel, void** parameters, const Gpu& gpu, Operation& launch) {
  const auto arguments = ReadArguments(kernel, parameters, {8, 8});
  const Range out{arguments[0], launch.thread_groups * sizeof(std::uint32_t)};
  const auto ids = std::make_shared<std::vector<std::uint32_t>>();
  launch.duration_ns = GroupDuration(arguments[1]);
  launch.on_dispatch = [ids, sm_count = gpu.description.sm_count](const Slots& slots) {
    for (const unsigned slot : slots.List()) ids->push_back(slot % sm_count);
  };
  launch.effect = [=] { TheHost().memory.Write(out.address, Run::CopyOf(ids->data(), out.size)); };
  return Touch(launch, gpu, out, sizeof(std::uint32_t), true);
}

bool Model(const Kernel& kernel, void** parameters, const Gpu& gpu, Operation& launch) {
  if (kernel.name == "gpustream_spin") return ModelSpin(kernel, parameters, launch);
  // The tests' stand-in launches this one, to keep a stream busy while other processes look on.
  if (kernel.name == "gpustream_real_time") {
    ModelSpin(kernel, parameters, launch);
    launch.real_ns = launch.duration_ns;
    return true;
  }
  if (kernel.name == "gpustream_bandwidth") return ModelBandwidth(kernel, parameters, gpu, launch);
  if (kernel.name == "gpustream_record_sm_ids") {
    return ModelRecordSmIds(kernel, parameters, gpu, launch);
  }
  Misuse(CUDA_ERROR_NOT_SUPPORTED, "the simulator has no model of " + kernel.name);
}

// A driver may wait for the launch or take its code away, and a caller can count on neither.
void CheckNotQueued(const Kernel& kernel) {
  for (const auto& queue : TheHost().scheduler.busy_queues()) {
    for (const Operation& operation : queue->operations) {
      if (operation.kernel != kernel.handle) continue;
      Misuse(CUDA_ERROR_ILLEGAL_STATE,
             kernel.name + " has not finished on stream " + Hex(queue->handle));
    }
  }
}

}  // namespace

CUresult LibraryLoadData_v12000(CUlibrary* handle, const void* code, CUjit_option* jit_options,
                                void** jit_values, unsigned jit_count, CUlibraryOption* /*options*/,
                                void** /*values*/, unsigned /*count*/) {
  CUlibrary& result = Deref(handle);
  Require(jit_count == 0 || (jit_options != nullptr && jit_values != nullptr),
          "the JIT options are missing");
  const auto library = std::make_shared<Library>();
  const std::string error = ParsePtx(&Deref(static_cast<const char*>(code)), *library);
  WriteErrorLog(error, jit_options, jit_values, jit_count);
  if (!error.empty()) Misuse(CUDA_ERROR_INVALID_PTX, error);
  for (const auto& kernel : library->kernels) kernel->handle = TheHost().kernels.Add(kernel);
  result = AsPointer<CUlibrary>(TheHost().libraries.Add(library));
  return CUDA_SUCCESS;
}

CUresult LibraryUnload_v12000(CUlibrary handle) {
  Host& host = TheHost();
  const auto library = host.libraries.Get(AsNumber(handle));
  for (const auto& kernel : library->kernels) CheckNotQueued(*kernel);
  for (const auto& kernel : library->kernels) host.kernels.Remove(kernel->handle);
  host.libraries.Remove(AsNumber(handle));
  return CUDA_SUCCESS;
}

CUresult LibraryGetKernel_v12000(CUkernel* handle, CUlibrary library, const char* name) {
  for (const auto& kernel : TheHost().libraries.Get(AsNumber(library))->kernels) {
    if (kernel->name != &Deref(name)) continue;
    Deref(handle) = AsPointer<CUkernel>(kernel->handle);
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult LaunchKernel_v4000(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                            unsigned group_x, unsigned group_y, unsigned group_z,
                            unsigned shared_bytes, CUstream handle, void** parameters,
                            void** extra) {
  Host& host = TheHost();
  const auto kernel = host.kernels.Get(AsNumber(function));
  const auto stream = host.StreamAt(handle);
  const Gpu& gpu = *stream->context->gpu;
  Require(grid_x > 0 && grid_x < 1U << 31, "the grid has no thread groups, or too many");
  Require(grid_y == 1 && grid_z == 1 && group_x == kThreadsPerSlot && group_y == 1 &&
              group_z == 1 && shared_bytes == 0 && extra == nullptr,
          "only a row of 256-thread groups without shared memory is simulated");
  if (gpu.Capability() < kernel->target) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  Operation launch;
  launch.kernel = kernel->handle;
  launch.thread_groups = grid_x;
  if (Model(*kernel, parameters, gpu, launch)) host.Enqueue(stream, std::move(launch));
  return CUDA_SUCCESS;
}

}  // namespace gpustream::sim
