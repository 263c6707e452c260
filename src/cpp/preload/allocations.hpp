// Counting the memory that a program takes from the driver and frees by itself.
//
// An entry is taken out before the driver frees its memory, because another thread may be given the
// same address or handle at once. No lock is held in the driver, whose free waits for the GPU. What
// is unknown here, such as imported memory, is the driver's business alone.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "preload/account.hpp"

namespace gpustream::preload {

class Allocations {
 public:
  using Handle = CUmemGenericAllocationHandle;

  explicit Allocations(Account& account) noexcept : account_(account) {}

  // The block has `rows` rows of `row_bytes`, or of `*pitch` if the driver sets that.
  CUresult Allocate(Call call, const CUdeviceptr* address, std::size_t row_bytes,
                    std::size_t rows = 1, const std::size_t* pitch = nullptr);
  CUresult Free(Call call, CUdeviceptr address);

  CUresult CreateArray(Call call, const CUarray* handle, const CUDA_ARRAY_DESCRIPTOR* shape);
  // It is defined for CUarray and CUmipmappedArray.
  template <typename Created>
  CUresult CreateArray(Call call, const Created* handle, const CUDA_ARRAY3D_DESCRIPTOR* shape,
                       unsigned levels = 1);
  CUresult DestroyArray(Call call, void* array);

  // Physical memory lives until its last handle is released and its last mapping is gone.
  CUresult Create(Call call, const Handle* handle, std::size_t bytes,
                  const CUmemAllocationProp* properties);
  CUresult Retain(Call call, const Handle* handle, const void* address);
  CUresult Release(Call call, Handle handle);
  CUresult Map(Call call, CUdeviceptr address, std::size_t bytes, Handle handle);
  CUresult Unmap(Call call, CUdeviceptr address, std::size_t bytes);

  // Its blocks and arrays have gone with it.
  void NoteContextEnded(CUcontext context);

 private:
  struct Block {
    Card* card;
    CUcontext context;
    std::size_t bytes;
  };
  struct Array {
    Charge charge;
    CUcontext context;
  };
  struct Mapping {
    std::shared_ptr<Charge> charge;
    std::size_t bytes;
  };

  template <typename Table>
  CUresult Remove(Call call, Table& table, typename Table::key_type key);
  // With the mutex held. Adds or removes a block, and returns the bytes of the pages that only it
  // touches. Small blocks share pages, and the driver keeps a page while any of it is in use.
  std::uint64_t CountPages(CUdeviceptr address, std::size_t bytes, int change);

  Account& account_;
  std::mutex mutex_;
  std::unordered_map<CUdeviceptr, Block> blocks_;
  std::unordered_map<std::uint64_t, int> blocks_ending_in_page_;
  std::unordered_map<void*, Array> arrays_;
  std::unordered_multimap<Handle, std::shared_ptr<Charge>> handles_;
  std::map<CUdeviceptr, Mapping> mappings_;
};

}  // namespace gpustream::preload
