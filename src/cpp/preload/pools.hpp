// Counting the driver's own pools: those of cuMemAllocAsync, and the one that a card's graphs
// share.
//
// A pool takes more than it is asked for, and gives memory back when it chooses. So what counts is
// what the driver says that it has reserved, read after each call that may change it, and each
// second.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

#include "preload/account.hpp"

namespace gpustream::preload {

class Pools {
 public:
  explicit Pools(Account& account) noexcept : account_(account) {}

  CUresult Create(Call call, const CUmemoryPool* pool, const CUmemPoolProps* properties);
  CUresult Destroy(Call call, CUmemoryPool pool);
  // A null pool is the current one of the stream's card.
  CUresult Allocate(Call call, const CUdeviceptr* address, std::size_t bytes, CUmemoryPool pool,
                    CUstream stream);

  // A graph's allocation takes its memory only when the graph is uploaded or launched.
  CUresult AddToGraph(Call call, const CUDA_MEM_ALLOC_NODE_PARAMS* node);
  CUresult AddToGraph(Call call, const CUgraphNodeParams* node);
  CUresult InstantiateGraph(Call call, const CUDA_GRAPH_INSTANTIATE_PARAMS* how,
                            CUstream default_stream);
  CUresult UploadGraph(Call call, CUstream stream);
  CUresult LaunchGraph(Call call, CUgraphExec graph, CUstream stream);

  void Recount();
  CUresult RecountAfter(Call call);
  void Trim();

 private:
  // A card's graphs have the null pool.
  using Key = std::pair<Card*, CUmemoryPool>;

  static std::uint64_t ReadReserved(Key key);
  static void Trim(Key key);
  CUresult AddToGraph(Call call, CUdevice device, std::size_t bytes);
  bool FitsAfter(Call upload, CUstream stream);
  Card* CardOf(CUmemoryPool pool);
  // `prepaid_bytes` are counted already, and become the pool's.
  void Recount(Key key, std::uint64_t prepaid_bytes = 0);

  Account& account_;
  std::atomic<bool> has_graph_memory_ = false;
  std::atomic<int> graphs_being_checked_ = 0;
  std::mutex mutex_;
  std::map<Key, std::uint64_t> counted_bytes_;
};

}  // namespace gpustream::preload
