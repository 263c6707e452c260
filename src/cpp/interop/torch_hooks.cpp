#include "interop/torch_hooks.hpp"

#include <bit>
#include <optional>
#include <thread>

#include "interop/earlier_tensors.hpp"
#include "interop/observer.hpp"
#include "interop/torch_pools.hpp"

namespace gpustream {
namespace {

using torch::DataPtr;
using torch::Gpu;
using torch::PoolId;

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

// PyTorch takes a tensor of its own cache to be used on the stream that allocated it, but any of
// these devices may be reading it. Once told, PyTorch puts off the reuse, and nobody waits.
bool RecordOnBusyStreams(void* pointer, Gpu gpu, torch::Deleter deleter,
                         const std::vector<Route>& readers) {
  bool any = false;
  for (const Route& reader : readers) {
    if (!reader.stream->HasQueuedWork()) continue;
    reader.stream->MarkLent();
    const torch::Stream stream = torch::ToStream(gpu, reader.stream->handle());
    Native().record_stream(Native().self, {pointer, {nullptr, deleter}, stream.device}, stream);
    any = true;
  }
  return any;
}

void DeleteUncapped(void* pointer) {
  if (pointer != nullptr && !InForkedChild() && TorchUsage::Get().open_blocks > 0 &&
      torch::HasCurrentStreams()) {
    CleanUp([&] {
      const auto [gpu, deleter] = TorchUsage::Get().FindTensor(pointer);
      if (deleter == nullptr) return;
      RecordOnBusyStreams(pointer, gpu, deleter, Routes::Get().OpenBlocksOn(TorchDriver(), gpu));
    });
  }
  DeleteTorchs(pointer);
}

// The free of a tensor from before the hooks is not seen, so its readers are recorded at the reuse.
bool MayStillBeRead(const DataPtr& memory, std::size_t nbytes) {
  if (!WasEarlierTensor(std::bit_cast<CUdeviceptr>(memory.data), nbytes)) return false;
  const Gpu gpu = memory.device.index;
  std::vector<Route> readers = Routes::Get().OpenBlocksOn(TorchDriver(), gpu);
  for (const auto& device : Routes::Get().DevicesOn(TorchDriver(), gpu)) {
    readers.push_back({device, device->stream});
  }
  return RecordOnBusyStreams(memory.data, gpu, memory.owner.get_deleter(), readers);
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

// `from_torch()` is the call of PyTorch's own allocator that the hook stands in for.
DataPtr AllocateUncapped(const auto& from_torch, std::size_t nbytes) {
  std::optional<RelaxedCapture> relaxed;
  if (TorchPools::Get().any_open()) relaxed.emplace();
  DataPtr memory = from_torch();
  while (MayStillBeRead(memory, nbytes)) {
    memory.owner.reset();
    memory = from_torch();
  }
  Adopt(memory, nbytes, Escape::kNobodysStream, DeleteUncapped);
  return memory;
}

// `pool` is where PyTorch will put it.
DataPtr AllocateFromPool(const auto& from_torch, std::size_t nbytes,
                         const TorchPools::Destination& pool) {
  const RelaxedCapture relaxed;
  DataPtr memory{nullptr, {nullptr, nullptr}, {}};
  CallWithoutGil([&] { memory = from_torch(); });
  const bool has_escaped = memory.data != nullptr && !TorchPools::Get().IsInSegment(memory.data);
  Adopt(memory, has_escaped ? nbytes : 0,
        pool.is_foreign ? Escape::kForeignPool : Escape::kNobodysStream);
  if (memory.data != nullptr && !has_escaped)
    TorchPools::Get().KeepIfReused(memory.data, pool.device.get());
  return memory;
}

// Memory that lies idle in one of the device's pools with use_on_oom.
std::optional<DataPtr> AllocateAsLastResort(const auto& from_torch, std::size_t nbytes,
                                            const std::shared_ptr<VirtualDevice>& device) {
  TorchPools& pools = TorchPools::Get();
  std::optional<DataPtr> memory;
  for (const TorchPools::Key& key : pools.LastResortsOf(*device)) {
    try {
      pools.Begin(key, [id = std::this_thread::get_id()](CUstream) {
        return std::this_thread::get_id() == id;
      });
    } catch (const std::exception&) {
      continue;  // another thread is inside it
    }
    try {
      memory = AllocateFromPool(from_torch, nbytes, {key, device});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the first refusal stands
    }
    pools.End(key);
    pools.Release(key);
    if (memory) break;
  }
  return memory;
}

// `at_an_address` is for a tensor that only PyTorch's own cache can hold.
DataPtr AllocateAny(const auto& from_torch, std::size_t nbytes, Gpu gpu, CUstream stream,
                    bool at_an_address = false) {
  RefuseInForkedChild();
  std::optional<TorchPools::Destination> pool;
  if (TorchPools::Get().any_open()) TorchPools::Get().FindDestination(gpu, stream, pool);
  if (pool) return AllocateFromPool(from_torch, nbytes, *pool);
  if (nbytes == 0) return AllocateUncapped(from_torch, 0);
  const Route route = FindPayer(gpu, stream);
  if (route && at_an_address) {
    throw ConfigError(
        "a tensor under a cap cannot be given an address of your choice. Allocate it in a "
        "torch.cuda.MemPool, or outside use().");
  }
  try {
    if (route) {
      void* pointer = AllocateTensor(route, nbytes);
      return {pointer, {pointer, DeleteAny}, {torch::Device::kCuda, gpu}};
    }
    TorchUsage::Get().CheckLimit(TorchDriver(), gpu, nbytes);
  } catch (const OutOfMemoryError& error) {
    auto memory = route ? AllocateAsLastResort(from_torch, nbytes, route.device) : std::nullopt;
    if (!memory) RefuseTorch(error);
    return std::move(*memory);
  }
  return AllocateUncapped(from_torch, nbytes);
}

DataPtr HookAllocate(void* self, std::size_t nbytes) {
  const auto from_torch = [&] { return Native().allocate(self, nbytes); };
  const Gpu gpu = torch::CurrentGpu();
  return AllocateAny(from_torch, nbytes, gpu, torch::CurrentStream(gpu));
}

DataPtr HookAllocateAt(void* self, std::size_t nbytes, void* address) {
  const auto from_torch = [&] { return Native().allocate_at(self, nbytes, address); };
  const Gpu gpu = torch::CurrentGpu();
  return AllocateAny(from_torch, nbytes, gpu, torch::CurrentStream(gpu), true);
}

void* HookRawAllocWithStream(void* self, std::size_t nbytes, CUstream stream) {
  const Gpu gpu = torch::CurrentGpu();
  const auto from_torch = [&] {
    void* pointer = Native().raw_alloc_with_stream(self, nbytes, stream);
    return DataPtr{pointer, {pointer, DeleteRaw}, {torch::Device::kCuda, gpu}};
  };
  return AllocateAny(from_torch, nbytes, gpu, stream).owner.release();
}

void* HookRawAlloc(void* self, std::size_t nbytes) {
  return HookRawAllocWithStream(self, nbytes, torch::CurrentStream(torch::CurrentGpu()));
}

void HookRecordStream(void* self, const DataPtr& memory, torch::Stream stream) {
  if (memory.data == nullptr || RecordTensor(memory.data, torch::HandleOf(stream))) return;
  if (const torch::Deleter deleter = memory.owner.get_deleter();
      deleter != DeleteAny && deleter != DeleteUncapped) {
    return Native().record_stream(self, memory, stream);
  }
  TorchPools::Get().RecordTensor(memory.data, memory.device,
                                 TorchUsage::Get().FindTensor(memory.data).deleter, stream);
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
  const Route route = FindPayer(gpu, torch::CurrentStream(gpu));
  if (!route) return Native().cache_info(self, gpu, largest_bytes);
  CallWithoutGil([&] { *largest_bytes = route.device->allocator->LargestAllocation(); });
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

void HookTorch() {
  torch::Replace({.allocate = HookAllocate,
                  .raw_alloc = HookRawAlloc,
                  .raw_alloc_with_stream = HookRawAllocWithStream,
                  .raw_delete = [](void*, void* pointer) { DeleteAny(pointer); },
                  .raw_deleter = [](void*) -> torch::Deleter { return DeleteAny; },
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
                  .restore_pool = HookRestorePool,
                  .cache_info = HookCacheInfo,
                  .copy_async = HookCopyAsync,
                  .allocate_at = HookAllocateAt});
}

}  // namespace gpustream
