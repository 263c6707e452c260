#include "interop/torch_private.hpp"

#include <cxxabi.h>
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <shared_mutex>
#include <span>
#include <tuple>
#include <typeinfo>

namespace gpustream::torch {
namespace {

constexpr const char* kCurrentAllocator = "_ZN3c104cuda20CUDACachingAllocator9allocatorE";
// The caching allocator exports no method. The pluggable one exports them all, and has the same
// base class, so its table says which slot is which.
constexpr const char* kPluggable = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator";
// c10::Error::Error(c10::SourceLocation, std::string). The derived class adds only its name, and
// not every release exports a constructor for it.
constexpr const char* kErrorConstructor =
    "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
constexpr const char* kOutOfMemoryType = "_ZTIN3c1016OutOfMemoryErrorE";
constexpr std::size_t kRoomForError = 1024;     // several times its size
constexpr std::size_t kTableHead = 2;           // an offset and a type_info come before the methods
constexpr std::size_t kRoomForOwnMethods = 32;  // a subclass may append some to the base's

struct SourceLocation {
  const char* function;
  const char* file;
  std::uint32_t line;
};

// No name spells out this layout, so it is used only with the releases that FindWorkspaces lists.
template <typename Workspace>
struct Workspaces {
  std::map<std::tuple<void*, void*>, Workspace> by_handle_and_stream;
  std::shared_mutex mutex;
};

struct Pieces {
  Native native;
  bool has_allocator = false;
  std::vector<void*> table;  // the caching allocator's, from its head

  Gpu (*count_gpus)() = nullptr;
  Gpu (*current_gpu)() = nullptr;
  Stream (*current_stream)(Gpu) = nullptr;
  CUstream (*handle_of)(const Stream*) = nullptr;
  decltype(&MakeSegmentSource) make_segment_source = nullptr;
  int (*malloc)(void**, std::size_t) = nullptr;
  int (*free)(void*) = nullptr;
  decltype(&RuntimeCopyToPeer) copy_to_peer = nullptr;
  void (*report_to_profiler)(void*, std::int64_t, std::size_t, std::size_t, Device) = nullptr;
  bool (*is_profiling)() = nullptr;
  void (*drop_workspaces)(CUstream) = nullptr;
  std::array<void* (*)(), 2> workspaces{};
  decltype(&TakeBlasWorkspaces) take_workspaces = nullptr;
  decltype(&VisitBlasWorkspaces) visit_workspaces = nullptr;
  Stream (*from_external)(CUstream, Gpu) = nullptr;
  int (*current_graph_task)() = nullptr;
  void (*construct_error)(void* self, SourceLocation where, std::string message) = nullptr;
  std::type_info* out_of_memory = nullptr;

  std::map<const void*, std::size_t> slots;  // by the address of a member of `native`
};

std::atomic<bool> process_is_exiting = false;
thread_local bool thread_is_exiting = false;

// Made after PyTorch's own thread-local streams, and so destroyed before them.
struct ThreadWatch {
  ~ThreadWatch() { thread_is_exiting = true; }
};

// Written by Inspect, before anything else here is called.
Pieces& GetPieces() {
  static Pieces& pieces = *new Pieces;  // PyTorch frees from its static destructors
  return pieces;
}

// The search covers the library's dependencies, libc10 and the CUDA runtime among them.
void* FindSymbol(const std::string& symbol) {
  void* library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return nullptr;
  void* found = dlsym(library, symbol.c_str());
  dlclose(library);
  return found;
}

template <typename Function>
bool FindFunction(Function& function, const std::string& symbol) {
  function = reinterpret_cast<Function>(FindSymbol(symbol));
  return function != nullptr;
}

std::span<void* const> FindPluggableTable() {
  void* table = FindSymbol(std::string("_ZTVN") + kPluggable + "E");
  Dl_info info{};
  ElfW(Sym)* symbol = nullptr;
  if (table == nullptr ||
      dladdr1(table, &info, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT) == 0 ||
      symbol == nullptr) {
    return {};
  }
  return {static_cast<void**>(table), symbol->st_size / sizeof(void*)};
}

// Zero, which is in the head, unless the method is there just once.
std::size_t FindSlot(std::span<void* const> table, const char* method, const char* prefix = "_ZN") {
  void* function = FindSymbol(std::string(prefix) + kPluggable + method);
  if (function == nullptr || std::ranges::count(table, function) != 1) return 0;
  return static_cast<std::size_t>(std::ranges::find(table, function) - table.begin());
}

bool FindNativeTable(Pieces& pieces, std::size_t size) {
  const auto* current = static_cast<std::atomic<void*>*>(FindSymbol(kCurrentAllocator));
  pieces.native.self = current == nullptr ? nullptr : current->load();
  if (pieces.native.self == nullptr || size == 0) return false;
  void** head = *static_cast<void***>(pieces.native.self) - kTableHead;
  const auto* type = static_cast<const std::type_info*>(head[1]);
  Dl_info info{};
  if (std::strstr(type->name(), "NativeCachingAllocator") == nullptr ||
      dladdr(static_cast<void*>(head + size + kRoomForOwnMethods), &info) == 0) {
    return false;
  }
  pieces.table.assign(head, head + size + kRoomForOwnMethods);
  return true;
}

// No name spells out a result's layout, so PyTorch makes one, with room to spare around it.
bool HasOurDataPtr() {
  struct Padded {
    DataPtr made;
    std::array<std::byte, 256> spare;
  };
  Padded (*make)(void*, std::function<void(void*)>, Device) = nullptr;
  if (!FindFunction(make,
                    "_ZN3c1029InefficientStdFunctionContext11makeDataPtrEPvSt8functionIFvS1_EENS_"
                    "6DeviceE")) {
    return false;
  }
  constexpr Device kDevice{Device::kCuda, 7};
  int anything = 0;
  Padded padded = make(&anything, [](void*) {}, kDevice);
  DataPtr& made = padded.made;
  Dl_info info{};
  const bool matches = made.data == &anything && made.device.type == kDevice.type &&
                       made.device.index == kDevice.index &&
                       dladdr(reinterpret_cast<void*>(made.owner.get_deleter()), &info) != 0;
  if (!matches) std::ignore = made.owner.release();
  return matches;
}

// The pluggable allocator leaves some methods to the base class, which exports none of them and
// refuses each by name.
template <typename Method>
bool RefusesAs(const char* name, void* method, auto... arguments) {
  const std::shared_ptr<void> pluggable = GetPieces().make_segment_source({}, {});
  try {
    reinterpret_cast<Method>(method)(pluggable.get(), arguments...);
  } catch (const std::exception& refusal) {
    return std::strstr(refusal.what(), name) != nullptr;
  }
  return false;
}

bool HasPoolMethodsAt(std::span<void* const> table, std::size_t slot) {
  constexpr Gpu kGpu = 0;
  return RefusesAs<decltype(Methods::count_pool_holds)>("getPoolUseCount", table[slot], kGpu,
                                                        PoolId{}) &&
         RefusesAs<decltype(Methods::hold_pool)>("createOrIncrefPool", table[slot + 1], kGpu,
                                                 PoolId{}, nullptr) &&
         RefusesAs<decltype(Methods::set_last_resort)>("setUseOnOOM", table[slot + 2], kGpu,
                                                       PoolId{}, false);
}

bool FindHelpers(Pieces& pieces) {
  pieces.out_of_memory = static_cast<std::type_info*>(FindSymbol(kOutOfMemoryType));
  return pieces.out_of_memory != nullptr &&
         FindFunction(pieces.construct_error, kErrorConstructor) &&
         FindFunction(pieces.count_gpus, "_ZN3c104cuda12device_countEv") &&
         FindFunction(pieces.from_external,
                      "_ZN3c104cuda21getStreamFromExternalEP11CUstream_sta") &&
         FindFunction(pieces.current_graph_task,
                      "_ZN5torch8autograd25get_current_graph_task_idEv") &&
         FindFunction(pieces.copy_to_peer, "cudaMemcpyPeerAsync") &&
         FindFunction(pieces.report_to_profiler,
                      "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE") &&
         FindFunction(pieces.is_profiling, "_ZN3c1022memoryProfilingEnabledEv") &&
         FindFunction(pieces.current_gpu, "_ZN3c104cuda14current_deviceEv") &&
         FindFunction(pieces.current_stream, "_ZN3c104cuda20getCurrentCUDAStreamEa") &&
         FindFunction(pieces.handle_of, "_ZNK3c104cuda10CUDAStream6streamEv") &&
         FindFunction(pieces.malloc, "cudaMalloc") && FindFunction(pieces.free, "cudaFree") &&
         FindFunction(pieces.make_segment_source,
                      "_ZN5torch4cuda22CUDAPluggableAllocator21createCustomAllocatorESt8functionIFP"
                      "vmiP11CUstream_stEES2_IFvS3_miS5_EE") &&
         // A MemPool passes its allocator on as it gets it: by shared pointer.
         FindSymbol(
             "_ZN2at4cuda7MemPoolC1ESt10shared_ptrIN3c104cuda20CUDACachingAllocator13CUDAAllocatorE"
             "Ebbb") != nullptr;
}

bool FindMethods(Pieces& pieces) {
  const std::span<void* const> table = FindPluggableTable();
  if (!FindNativeTable(pieces, table.size())) return false;
  const auto take = [&]<typename Method>(Method& method, std::size_t slot) {
    if (slot == 0) return false;
    method = reinterpret_cast<Method>(pieces.table[slot]);
    pieces.slots[static_cast<const void*>(&method)] = slot;
    return true;
  };
  const auto find = [&](auto& method, const char* name) {
    return take(method, FindSlot(table, name));
  };
  Native& native = pieces.native;
  const std::size_t restore = FindSlot(
      table,
      "22setCheckpointPoolStateEaSt10shared_ptrIN3c104cuda20CUDACachingAllocator14Allocator"
      "StateEE");
  // Between those two, later releases have allocateWithAddress, last, and restoreExpandableSegment.
  const std::size_t name = FindSlot(table, "4nameB5cxx11Ev");
  if (name <= restore || name > restore + 3) return false;
  if (name > restore + 1 && !(RefusesAs<decltype(Methods::allocate_at)>(
                                  "allocateWithAddress", table[name - 1], std::size_t{}, nullptr) &&
                              take(native.allocate_at, name - 1))) {
    return false;
  }
  const std::size_t release = FindSlot(table, "11releasePoolEaSt4pairIyyE");
  constexpr std::size_t kReleaseToShare = 6;
  return take(native.release_pool, release) &&
         FindSlot(table, "14shareIpcHandleEPv") == release + kReleaseToShare &&
         HasPoolMethodsAt(table, release + 1) && take(native.count_pool_holds, release + 1) &&
         take(native.hold_pool, release + 2) && take(native.set_last_resort, release + 3) &&
         take(native.raw_deleter, FindSlot(table, "11raw_deleterEv", "_ZNK")) &&
         find(native.allocate, "8allocateEm") && find(native.raw_alloc, "9raw_allocEm") &&
         find(native.raw_alloc_with_stream, "21raw_alloc_with_streamEmP11CUstream_st") &&
         find(native.raw_delete, "10raw_deleteEPv") &&
         find(native.record_stream, "12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE") &&
         find(native.empty_cache, "10emptyCacheESt4pairIyyE") &&
         find(native.begin_pool,
              "19beginAllocateToPoolEaSt4pairIyyESt8functionIFbP11CUstream_stEE") &&
         find(native.end_pool, "17endAllocateToPoolEaSt4pairIyyE") &&
         take(native.restore_pool, restore) && find(native.cache_info, "9cacheInfoEaPm") &&
         find(native.copy_async, "11memcpyAsyncEPviPKvimP11CUstream_stb");
}

template <typename Workspace>
std::shared_ptr<void> TakeWorkspaces(CUstream stream) {
  const auto taken = std::make_shared<std::vector<Workspace>>();
  for (const auto find : GetPieces().workspaces) {
    auto& all = *static_cast<Workspaces<Workspace>*>(find());
    const std::lock_guard lock(all.mutex);
    for (auto& [key, workspace] : all.by_handle_and_stream) {
      if (std::get<1>(key) == stream) taken->push_back(std::move(workspace));
    }
    std::erase_if(all.by_handle_and_stream,
                  [&](const auto& entry) { return std::get<1>(entry.first) == stream; });
  }
  return taken->empty() ? nullptr : taken;
}

void* AddressOf(const DataPtr& workspace) { return workspace.data; }
void* AddressOf(const std::pair<DataPtr, std::size_t>& workspace) { return workspace.first.data; }

template <typename Workspace>
void VisitWorkspaces(const std::function<void(CUstream, void*)>& visit) {
  for (const auto find : GetPieces().workspaces) {
    auto& all = *static_cast<Workspaces<Workspace>*>(find());
    const std::shared_lock lock(all.mutex);
    for (const auto& [key, workspace] : all.by_handle_and_stream) {
      visit(static_cast<CUstream>(std::get<1>(key)), AddressOf(workspace));
    }
  }
}

template <typename Workspace>
void UseLayout(Pieces& pieces) {
  pieces.take_workspaces = TakeWorkspaces<Workspace>;
  pieces.visit_workspaces = VisitWorkspaces<Workspace>;
}

// 2.11 cannot drop the workspaces of one stream by itself. From 2.16 on, none is kept by default.
bool FindWorkspaces(Pieces& pieces, const std::string& release) {
  const auto is_among = [&](std::initializer_list<const char*> releases) {
    return std::ranges::count(releases, release) > 0;
  };
  if (FindFunction(pieces.workspaces[0], "_ZN2at4cuda33cublas_handle_stream_to_workspaceEv") &&
      FindFunction(pieces.workspaces[1], "_ZN2at4cuda35cublaslt_handle_stream_to_workspaceEv")) {
    if (is_among({"2.11", "2.12"})) UseLayout<DataPtr>(pieces);
    if (is_among({"2.13", "2.14", "2.15", "2.16"})) {
      UseLayout<std::pair<DataPtr, std::size_t>>(pieces);
    }
  }
  return FindFunction(pieces.drop_workspaces,
                      "_ZN2at4cuda30clearCublasWorkspacesForStreamEP11CUstream_st") ||
         pieces.take_workspaces != nullptr;
}

// std::exception is c10::Error's only base, and its destructor is virtual.
void DestroyError(void* error) { static_cast<std::exception*>(error)->~exception(); }

}  // namespace

std::string Inspect(const std::string& release) {
  Pieces& pieces = GetPieces();
  if (!HasOurDataPtr() || !FindHelpers(pieces)) return "functions of its C++ library";
  if (!FindMethods(pieces)) return "the methods of its caching allocator";
  if (!FindWorkspaces(pieces, release)) return "its cuBLAS workspaces";
  pieces.has_allocator = true;
  return {};
}

const Native* FindNative() noexcept {
  return GetPieces().has_allocator ? &GetPieces().native : nullptr;
}

void Replace(const Methods& hooks) {
  Pieces& pieces = GetPieces();
  // The library's table is read-only, so the object gets a copy, which is never freed.
  auto& table = *new std::vector<void*>(pieces.table);
  const auto put = [&](auto... members) {
    const auto one = [&](auto member) {
      const auto slot = pieces.slots.find(static_cast<const void*>(&(pieces.native.*member)));
      if (hooks.*member == nullptr || slot == pieces.slots.end()) return;
      table[slot->second] = reinterpret_cast<void*>(hooks.*member);
    };
    (one(members), ...);
  };
  put(&Methods::allocate, &Methods::raw_alloc, &Methods::raw_alloc_with_stream,
      &Methods::raw_delete, &Methods::raw_deleter, &Methods::record_stream, &Methods::empty_cache,
      &Methods::hold_pool, &Methods::set_last_resort, &Methods::begin_pool, &Methods::end_pool,
      &Methods::release_pool, &Methods::restore_pool, &Methods::cache_info, &Methods::copy_async,
      &Methods::allocate_at);
  std::atomic_ref(*static_cast<void***>(pieces.native.self)).store(table.data() + kTableHead);
}

Gpu CurrentGpu() {
  const Pieces& pieces = GetPieces();
  // It spares each allocation a call to CUDA's runtime.
  static const bool is_alone = pieces.count_gpus() == 1;
  return is_alone ? Gpu{0} : pieces.current_gpu();
}

CUstream CurrentStream(Gpu gpu) {
  const Stream stream = GetPieces().current_stream(gpu);
  thread_local const ThreadWatch watch;
  return HandleOf(stream);
}

bool HasCurrentStreams() noexcept { return !thread_is_exiting && !process_is_exiting; }

void NoteExit() noexcept { process_is_exiting = true; }

bool IsOwnCurrentStream(Gpu gpu, CUstream handle) {
  const Stream current = GetPieces().current_stream(gpu);
  // An external stream's id is its handle, and so is the default stream's.
  return HandleOf(current) == handle && current.id != std::bit_cast<std::int64_t>(handle);
}

Stream ToStream(Gpu gpu, CUstream external) { return GetPieces().from_external(external, gpu); }

bool IsInBackward() { return GetPieces().current_graph_task() != -1; }

CUstream HandleOf(Stream stream) { return GetPieces().handle_of(&stream); }

std::shared_ptr<void> MakeSegmentSource(
    std::function<void*(std::size_t, int, CUstream)> allocate,
    std::function<void(void*, std::size_t, int, CUstream)> free) {
  return GetPieces().make_segment_source(std::move(allocate), std::move(free));
}

void* RuntimeMalloc(std::size_t nbytes) {
  void* pointer = nullptr;
  return GetPieces().malloc(&pointer, nbytes) == 0 ? pointer : nullptr;
}

void RuntimeFree(void* pointer) noexcept { GetPieces().free(pointer); }

int RuntimeCopyToPeer(void* target, int target_gpu, const void* source, int source_gpu,
                      std::size_t nbytes, CUstream stream) {
  return GetPieces().copy_to_peer(target, target_gpu, source, source_gpu, nbytes, stream);
}

bool IsProfilingMemory() { return GetPieces().is_profiling(); }

void ReportToProfiler(void* pointer, std::int64_t nbytes, std::size_t in_use_bytes, Gpu gpu) {
  GetPieces().report_to_profiler(pointer, nbytes, in_use_bytes, in_use_bytes, {Device::kCuda, gpu});
}

void DropBlasWorkspaces(CUstream stream) {
  const Pieces& pieces = GetPieces();
  if (pieces.drop_workspaces != nullptr) return pieces.drop_workspaces(stream);
  TakeBlasWorkspaces(stream);
}

std::shared_ptr<void> TakeBlasWorkspaces(CUstream stream) {
  const auto take = GetPieces().take_workspaces;
  return take == nullptr ? nullptr : take(stream);
}

void VisitBlasWorkspaces(const std::function<void(CUstream, void*)>& visit) {
  if (const auto each = GetPieces().visit_workspaces) each(visit);
}

void ThrowOutOfMemory(const std::string& cause) {
  // Batch-size finders look for PyTorch's own first words.
  const std::string message = "CUDA out of memory. " + cause;
  void* error = abi::__cxa_allocate_exception(kRoomForError);
  try {
    GetPieces().construct_error(error, {"allocate", "gpustream", 0}, message);
  } catch (...) {
    abi::__cxa_free_exception(error);
    throw;
  }
  abi::__cxa_throw(error, GetPieces().out_of_memory, DestroyError);
}

}  // namespace gpustream::torch
