#include "interop/torch_hooks.hpp"

#include <atomic>
#include <optional>
#include <thread>

#include "interop/observer.hpp"
#include "interop/torch_pools.hpp"

namespace gpustream {
namespace {

using torch::DataPtr;
using torch::Gpu;
using torch::PoolId;

std::atomic<bool> is_installed{false};

const torch::Native& Native() noexcept { return *torch::FindNative(); }

void DeleteRaw(void* pointer) { Native().raw_delete(Native().self, pointer); }

void DeleteTorchs(void* pointer) {
  if (pointer == nullptr || InForkedChild()) return;
  const torch::Deleter deleter = TorchUsage::Get().RemoveTensor(pointer);
  TorchPools::Get().FreeTensor(pointer, deleter != nullptr ? deleter : DeleteRaw);
}

// Frees memory of either allocator.
void DeleteAny(void* pointer) {
  if (!FreeTensor(pointer)) DeleteTorchs(pointer);
}

// From now on it is freed through `deleter`.
void Adopt(DataPtr& memory, std::size_t counted_bytes, Escape why,
           torch::Deleter deleter = DeleteAny) {
  if (memory.data != nullptr) {
    TorchUsage::Get().AddTensor(TorchDriver(), memory.device.index, memory.data, counted_bytes,
                                memory.owner.get_deleter(), why);
  }
  memory.owner.get_deleter() = deleter;
}

// If nobody pays, it sets `why`.
Route FindPayer(Gpu gpu, CUstream stream, Escape& why) {
  const Driver& driver = TorchDriver();
  Route route;
  try {
    route = Routes::Get().OfStream(driver, stream);
  } catch (const ClosedError&) {
    if (is_installed) throw;  // otherwise only a block was ever charged, and the stream is nobody's
  }
  why = route ? Escape::kNoInstall : Escape::kNobodysStream;
  if (route && is_installed) return route;
  Route by_default = Routes::Get().OfDefault(driver, gpu, stream);
  if (!route || by_default.tenant == route.tenant) return by_default;
  RefuseCapture(*route.stream);
  return {};
}

using FromTorch = DataPtr (*)(std::size_t nbytes, Gpu gpu, CUstream stream);

DataPtr AllocateUncapped(FromTorch from_torch, std::size_t nbytes, Gpu gpu, CUstream stream,
                         Escape why) {
  std::optional<RelaxedCapture> relaxed;
  if (TorchPools::Get().any_open()) relaxed.emplace();
  DataPtr memory = from_torch(nbytes, gpu, stream);
  Adopt(memory, nbytes, why, DeleteTorchs);
  return memory;
}

// `pool` is where PyTorch will put it.
DataPtr AllocateFromPool(FromTorch from_torch, std::size_t nbytes, Gpu gpu, CUstream stream,
                         const TorchPools::Destination& pool) {
  using Kind = TorchPools::Kind;
  const RelaxedCapture relaxed;
  DataPtr memory{nullptr, {nullptr, nullptr}, {}};
  CallWithoutGil([&] { memory = from_torch(nbytes, gpu, stream); });
  const auto home = TorchPools::Get().HomeOf(memory.data);
  const bool has_escaped = memory.data != nullptr && home == TorchPools::Home::kElsewhere;
  if (has_escaped && pool.kind == Kind::kDevices) {
    throw ConfigError(
        "PyTorch bypassed the block's MemPool, as it does after caching_allocator_enable(False), "
        "so the tensor would not be capped. Call gpustream.interop.torch.install() before PyTorch "
        "starts CUDA, or switch caching back on.");
  }
  const Escape why = pool.kind == Kind::kForeign ? Escape::kForeignPool : Escape::kNobodysStream;
  // torch.compile's graphs insist that their tensors have raw_deleter(), which without install()
  // is still PyTorch's.
  if (is_installed || home == TorchPools::Home::kDevicePool) {
    Adopt(memory, has_escaped ? nbytes : 0, why);
  } else if (has_escaped && TorchUsage::Get().open_blocks > 0) {
    // Its free is not seen, so it counts until its address is used again.
    TorchUsage::Get().AddTensor(TorchDriver(), gpu, memory.data, nbytes, memory.owner.get_deleter(),
                                why);
  }
  return memory;
}

// A block that lies idle in one of the tenant's pools with use_on_oom.
std::optional<DataPtr> AllocateAsLastResort(FromTorch from_torch, std::size_t nbytes, Gpu gpu,
                                            CUstream stream,
                                            const std::shared_ptr<Tenant>& tenant) {
  TorchPools& pools = TorchPools::Get();
  std::optional<DataPtr> memory;
  for (const TorchPools::Key& key : pools.LastResortsOf(*tenant)) {
    try {
      pools.Begin(key, [id = std::this_thread::get_id()](CUstream) {
        return std::this_thread::get_id() == id;
      });
    } catch (const std::exception&) {
      continue;  // another thread is inside it
    }
    try {
      memory = AllocateFromPool(from_torch, nbytes, gpu, stream, {key, tenant});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first refusal stands
    }
    pools.End(key);
    pools.Release(key);
    if (memory) break;
  }
  return memory;
}

DataPtr AllocateAny(FromTorch from_torch, std::size_t nbytes, Gpu gpu, CUstream stream) {
  RefuseInForkedChild();
  std::optional<TorchPools::Destination> pool;
  if (TorchPools::Get().any_open()) TorchPools::Get().FindDestination(gpu, stream, pool);
  if (pool) return AllocateFromPool(from_torch, nbytes, gpu, stream, *pool);
  if (nbytes == 0) return AllocateUncapped(from_torch, 0, gpu, stream, Escape::kNone);
  Escape why = Escape::kNone;
  const Route route = FindPayer(gpu, stream, why);
  try {
    if (route) {
      void* pointer = AllocateTensor(route, nbytes);
      return {pointer, {pointer, DeleteAny}, {torch::Device::kCuda, gpu}};
    }
    TorchUsage::Get().CheckLimit(TorchDriver(), gpu, nbytes);
  } catch (const OutOfMemoryError& error) {
    auto memory =
        route ? AllocateAsLastResort(from_torch, nbytes, gpu, stream, route.tenant) : std::nullopt;
    if (!memory) RefuseTorch(error);
    return std::move(*memory);
  }
  return AllocateUncapped(from_torch, nbytes, gpu, stream, why);
}

DataPtr HookAllocate(void* /*self*/, std::size_t nbytes) {
  const auto from_torch = [](std::size_t size, Gpu, CUstream) {
    return Native().allocate(Native().self, size);
  };
  const Gpu gpu = torch::CurrentGpu();
  return AllocateAny(from_torch, nbytes, gpu, torch::CurrentStream(gpu));
}

void* HookRawAllocWithStream(void* /*self*/, std::size_t nbytes, CUstream stream) {
  const auto from_torch = [](std::size_t size, Gpu gpu, CUstream on) {
    void* pointer = Native().raw_alloc_with_stream(Native().self, size, on);
    return DataPtr{pointer, {pointer, DeleteRaw}, {torch::Device::kCuda, gpu}};
  };
  return AllocateAny(from_torch, nbytes, torch::CurrentGpu(), stream).owner.release();
}

void* HookRawAlloc(void* self, std::size_t nbytes) {
  return HookRawAllocWithStream(self, nbytes, torch::CurrentStream(torch::CurrentGpu()));
}

void HookRecordStream(void* self, const DataPtr& memory, torch::Stream stream) {
  if (memory.data == nullptr || RecordTensor(memory.data, torch::HandleOf(stream))) return;
  if (const torch::Deleter deleter = memory.owner.get_deleter();
      deleter != DeleteAny && deleter != DeleteTorchs) {
    return Native().record_stream(self, memory, stream);
  }
  TorchPools::Get().RecordTensor(memory.data, memory.device,
                                 TorchUsage::Get().FindTensor(memory.data), stream);
}

torch::CheckpointDelta HookRestorePool(void* self, Gpu gpu, std::shared_ptr<void> state) {
  TorchPools::Get().TellOfAllReaders();
  torch::CheckpointDelta delta = Native().restore_pool(self, gpu, std::move(state));
  for (void* pointer : delta.freed) TorchUsage::Get().RemoveTensor(pointer);
  for (DataPtr& memory : delta.allocated) Adopt(memory, 0, Escape::kNone);
  return delta;
}

// cuDNN's search for the fastest algorithm tries no workspace larger than this.
void HookCacheInfo(void* self, Gpu gpu, std::size_t* largest_bytes) {
  CUstream stream = torch::CurrentStream(gpu);
  Route route = Routes::Get().OfStream(TorchDriver(), stream);
  if (!route) route = Routes::Get().OfDefault(TorchDriver(), gpu, stream);
  if (!route) return Native().cache_info(self, gpu, largest_bytes);
  CallWithoutGil([&] { *largest_bytes = route.tenant->allocator->LargestAllocation(); });
}

// Between GPUs that are not peers, a plain copy reaches only cudaMalloc's memory.
int HookCopyAsync(void* self, void* target, int target_gpu, const void* source, int source_gpu,
                  std::size_t nbytes, CUstream stream, bool are_peers) {
  if (target_gpu != source_gpu && !are_peers) {
    return torch::RuntimeCopyToPeer(target, target_gpu, source, source_gpu, nbytes, stream);
  }
  return Native().copy_async(self, target, target_gpu, source, source_gpu, nbytes, stream,
                             are_peers);
}

}  // namespace

void HookTorch(bool installed) {
  torch::Methods hooks{
      .allocate = HookAllocate,
      .raw_alloc = HookRawAlloc,
      .raw_alloc_with_stream = HookRawAllocWithStream,
      .raw_delete = [](void*, void* pointer) { DeleteAny(pointer); },
      .record_stream = HookRecordStream,
      .empty_cache = [](void*, PoolId id) { TorchPools::Get().EmptyCache(id); },
      .hold_pool =
          [](void*, Gpu gpu, PoolId id, std::shared_ptr<void> source) {
            TorchPools::Get().Hold({gpu, id}, std::move(source));
          },
      .set_last_resort =
          [](void*, Gpu gpu, PoolId id, bool is_one) {
            if (!InForkedChild()) TorchPools::Get().SetLastResort({gpu, id}, is_one);
          },
      .begin_pool =
          [](void*, Gpu gpu, PoolId id, torch::StreamFilter filter) {
            TorchPools::Get().Begin({gpu, id}, std::move(filter));
          },
      .end_pool = [](void*, Gpu gpu, PoolId id) { TorchPools::Get().End({gpu, id}); },
      .release_pool =
          [](void*, Gpu gpu, PoolId id) {
            if (!InForkedChild()) TorchPools::Get().Release({gpu, id});
          },
      .copy_async = HookCopyAsync};
  if (installed) {
    hooks.raw_deleter = [](void*) -> torch::Deleter { return DeleteAny; };
    hooks.restore_pool = HookRestorePool;
    hooks.cache_info = HookCacheInfo;
  }
  is_installed = installed;
  torch::Replace(hooks);
}

}  // namespace gpustream
