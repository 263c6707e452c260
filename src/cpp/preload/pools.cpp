#include "preload/pools.hpp"

#include <algorithm>

namespace gpustream::preload {

std::uint64_t Pools::ReadReserved(Key key) {
  const auto [card, pool] = key;
  cuuint64_t bytes = 0;
  if (pool != nullptr) {
    real::MemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
  } else {
    real::DeviceGetGraphMemAttribute(card->device, CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT, &bytes);
  }
  return bytes;
}

void Pools::Trim(Key key) {
  const auto [card, pool] = key;
  const RelaxedCapture relaxed;
  pool != nullptr ? real::MemPoolTrimTo(pool, 0) : real::DeviceGraphMemTrim(card->device);
}

void Pools::Recount(Key key, std::uint64_t prepaid_bytes) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t bytes = ReadReserved(key);
  const std::uint64_t before = std::exchange(counted_bytes_[key], bytes) + prepaid_bytes;
  Account::Add(*key.first, static_cast<std::int64_t>(bytes - before));
}

void Pools::Recount() {
  const std::lock_guard lock(mutex_);
  for (auto& [key, counted] : counted_bytes_) {
    const RelaxedCapture relaxed;
    // Growth is counted by the thread that causes it, which has paid for it in advance.
    const std::uint64_t bytes = std::min(counted, ReadReserved(key));
    Account::Add(*key.first, static_cast<std::int64_t>(bytes - std::exchange(counted, bytes)));
  }
}

CUresult Pools::RecountAfter(Call call) {
  const CUresult result = call();
  Recount();
  return result;
}

void Pools::Trim() {
  std::unique_lock lock(mutex_);
  for (const auto& [key, counted] : counted_bytes_) {
    // A graph that is being checked would seem to fit, and its launch would map the memory again.
    if (key.second == nullptr && graphs_being_checked_ > 0) continue;
    const ContextScope scope(PrimaryContext(key.first->device));
    Trim(key);
  }
  lock.unlock();
  Recount();
}

// Null for a pool of host memory, and for an imported one.
Card* Pools::CardOf(CUmemoryPool pool) {
  std::unique_lock lock(mutex_);
  for (const auto& [key, counted] : counted_bytes_) {
    if (key.second == pool) return key.first;
  }
  lock.unlock();
  CUdevice device = kNoDevice;
  for (int ordinal = 0; real::DeviceGet(&device, ordinal) == CUDA_SUCCESS; ++ordinal) {
    CUmemoryPool by_default = nullptr;
    real::DeviceGetDefaultMemPool(&by_default, device);
    if (by_default == pool) return account_.Find(device);
  }
  return nullptr;
}

CUresult Pools::Create(Call call, const CUmemoryPool* pool, const CUmemPoolProps* properties) {
  if (const CUresult result = call()) return result;
  if (Card* card = account_.Find(DeviceAt(properties->location))) Recount({card, *pool});
  return CUDA_SUCCESS;
}

CUresult Pools::Destroy(Call call, CUmemoryPool pool) {
  // The lock is held throughout, since asking about a pool that has been destroyed is undefined.
  const std::lock_guard lock(mutex_);
  if (const CUresult result = call()) return result;
  std::erase_if(counted_bytes_, [&](const auto& entry) {
    const auto& [key, counted] = entry;
    if (key.second == pool) Account::Add(*key.first, -static_cast<std::int64_t>(counted));
    return key.second == pool;
  });
  return CUDA_SUCCESS;
}

CUresult Pools::Allocate(Call call, const CUdeviceptr* address, std::size_t bytes,
                         CUmemoryPool pool, CUstream stream) {
  const RelaxedCapture relaxed;
  if (pool == nullptr) {
    const CUdevice device = DeviceOf(ContextOf(stream));
    if (device == kNoDevice || real::DeviceGetMemPool(&pool, device) != CUDA_SUCCESS) return call();
  }
  Card* card = bytes > 0 ? CardOf(pool) : nullptr;
  if (card == nullptr) return call();
  if (IsCapturing(stream)) return AddToGraph(call, card->device, bytes);

  const Key key{card, pool};
  cuuint64_t used_bytes = 0;
  real::MemPoolGetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT, &used_bytes);
  const std::uint64_t reserved_bytes = ReadReserved(key);
  const std::uint64_t idle_bytes = reserved_bytes - std::min(reserved_bytes, used_bytes);
  Charge least(account_, *card);
  if (!least.Resize(bytes - std::min(bytes, idle_bytes))) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = call();
  Recount(key, least.Detach());
  if (result != CUDA_SUCCESS || account_.Take(*card, 0)) return result;

  // The pool took more than was foreseen, and lets go of it only when the free has run.
  real::MemFreeAsync(*address, stream);
  real::StreamSynchronize(stream);
  Trim(key);
  Recount(key);
  return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult Pools::AddToGraph(Call call, CUdevice device, std::size_t bytes) {
  Card* card = account_.Find(device);
  if (card == nullptr) return call();
  has_graph_memory_ = true;
  // One allocation that could not fit is refused at once, where the program expects it.
  const RelaxedCapture relaxed;
  const std::uint64_t least_bytes = bytes - std::min(bytes, ReadReserved({card, nullptr}));
  return Charge(account_, *card).Resize(least_bytes) ? call() : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult Pools::AddToGraph(Call call, const CUDA_MEM_ALLOC_NODE_PARAMS* node) {
  if (node == nullptr) return call();
  return AddToGraph(call, DeviceAt(node->poolProps.location), node->bytesize);
}

CUresult Pools::AddToGraph(Call call, const CUgraphNodeParams* node) {
  if (node == nullptr || node->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) return call();
  return AddToGraph(call, DeviceAt(node->alloc.poolProps.location), node->alloc.bytesize);
}

// Uploading maps a graph's memory and runs nothing, so what does not fit can still be given back.
bool Pools::FitsAfter(Call upload, CUstream stream) {
  bool fits = true;
  ++graphs_being_checked_;
  upload();
  const RelaxedCapture relaxed;
  account_.ForEachAdmitted([&](Card& card) {
    Recount({&card, nullptr});
    if (account_.Take(card, 0)) return;
    fits = false;
    real::StreamSynchronize(stream);
    Trim({&card, nullptr});
    Recount({&card, nullptr});
  });
  --graphs_being_checked_;
  return fits;
}

CUresult Pools::UploadGraph(Call call, CUstream stream) {
  if (!has_graph_memory_ || IsCapturing(stream)) return call();
  CUresult result = CUDA_SUCCESS;
  const auto upload = [&] { return result = call(); };
  // The second try is made without what other graphs had left idle.
  return FitsAfter(upload, stream) || FitsAfter(upload, stream) ? result : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult Pools::InstantiateGraph(Call call, const CUDA_GRAPH_INSTANTIATE_PARAMS* how,
                                 CUstream default_stream) {
  const bool uploads = how != nullptr && (how->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) != 0;
  if (!uploads || !has_graph_memory_) return call();
  CUresult result = CUDA_SUCCESS;
  // The graph is the program's even if it does not fit, and its launch is then refused.
  FitsAfter([&] { return result = call(); },
            how->hUploadStream != nullptr ? how->hUploadStream : default_stream);
  return result;
}

CUresult Pools::LaunchGraph(Call call, CUgraphExec graph, CUstream stream) {
  if (!has_graph_memory_.load(std::memory_order_relaxed) || IsCapturing(stream)) return call();
  const CUresult uploaded = UploadGraph([&] { return real::GraphUpload(graph, stream); }, stream);
  const CUresult result = uploaded == CUDA_ERROR_OUT_OF_MEMORY ? uploaded : call();
  const RelaxedCapture relaxed;
  account_.ForEachAdmitted([&](Card& card) { Recount({&card, nullptr}); });
  return result;
}

}  // namespace gpustream::preload
