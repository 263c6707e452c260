#include "preload/allocations.hpp"

#include <algorithm>
#include <utility>

namespace gpustream::preload {
namespace {

constexpr std::uint64_t kPageBytes = 2 << 20;
// More than any card has, and too little to overflow a sum.
constexpr double kMostBytes = 0x1p60;

std::uint64_t Product(double left, double right) {
  return static_cast<std::uint64_t>(std::min(left * right, kMostBytes));
}

// The newer formats, which are packed or compressed, take at most 4 bytes too.
unsigned ChannelBytes(CUarray_format format) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
      return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
      return 2;
    default:
      return 4;
  }
}

// Without the padding, which the driver does not tell.
std::uint64_t ArrayBytes(const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels) {
  if ((shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) != 0) return 0;
  const bool has_layers = (shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  double elements = 0;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 32U); ++level) {
    const auto halved = [&](std::size_t size) { return std::max<double>(size >> level, 1); };
    const double depth = has_layers ? static_cast<double>(shape.Depth) : halved(shape.Depth);
    elements += halved(shape.Width) * halved(shape.Height) * depth;
  }
  return Product(elements, shape.NumChannels * ChannelBytes(shape.Format));
}

}  // namespace

std::uint64_t Allocations::CountPages(CUdeviceptr address, std::size_t bytes, int change) {
  const auto count = [&](std::uint64_t page) -> std::uint64_t {
    const int blocks = blocks_ending_in_page_[page] += change;
    if (blocks == 0) blocks_ending_in_page_.erase(page);
    return blocks == (change > 0 ? 1 : 0) ? 1 : 0;
  };
  const std::uint64_t first = address / kPageBytes, last = (address + bytes - 1) / kPageBytes;
  // A page that a block fills needs no count, which makes the usual large block quicker.
  if ((address | bytes) % kPageBytes == 0) return bytes;
  return kPageBytes *
         (first == last ? count(first) : count(first) + count(last) + last - first - 1);
}

CUresult Allocations::Allocate(Call call, const CUdeviceptr* address, std::size_t row_bytes,
                               std::size_t rows, const std::size_t* pitch) {
  Card* card = account_.Find(CurrentDevice());
  const std::uint64_t least_bytes = Product(row_bytes, rows);
  if (card == nullptr || address == nullptr || least_bytes == 0) return call();
  // A small block may fit in a page that is counted already, which only its address will show.
  Charge charge(account_, *card);
  const std::uint64_t pages = least_bytes < kPageBytes ? 0 : (least_bytes - 1) / kPageBytes + 1;
  if (!charge.Resize(pages * kPageBytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (const CUresult result = call()) return result;

  const Block block{card, CurrentContext(), (pitch != nullptr ? *pitch : row_bytes) * rows};
  std::unique_lock lock(mutex_);
  const std::uint64_t new_bytes = CountPages(*address, block.bytes, 1);
  blocks_[*address] = block;
  lock.unlock();
  const bool fits = charge.Resize(new_bytes);
  Account::Add(*card, static_cast<std::int64_t>(new_bytes - charge.Detach()));
  if (fits) return CUDA_SUCCESS;
  Free([&] { return real::MemFree(*address); }, *address);
  return CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult Allocations::Free(Call call, CUdeviceptr address) {
  std::unique_lock lock(mutex_);
  auto entry = blocks_.extract(address);
  lock.unlock();
  const CUresult result = call();
  if (!entry) return result;
  lock.lock();
  if (result == CUDA_SUCCESS) {
    const std::uint64_t freed_bytes = CountPages(address, entry.mapped().bytes, -1);
    Account::Add(*entry.mapped().card, -static_cast<std::int64_t>(freed_bytes));
  } else {
    blocks_.insert(std::move(entry));
  }
  return result;
}

template <typename Table>
CUresult Allocations::Remove(Call call, Table& table, typename Table::key_type key) {
  std::unique_lock lock(mutex_);
  auto entry = table.extract(key);
  lock.unlock();
  const CUresult result = call();
  if (result != CUDA_SUCCESS) {
    lock.lock();
    table.insert(std::move(entry));
  }
  return result;
}

CUresult Allocations::CreateArray(Call call, const CUarray* handle,
                                  const CUDA_ARRAY_DESCRIPTOR* shape) {
  if (shape == nullptr) return call();
  const CUDA_ARRAY3D_DESCRIPTOR flat{shape->Width,  shape->Height,      0,
                                     shape->Format, shape->NumChannels, 0};
  return CreateArray(call, handle, &flat);
}

template <typename Created>
CUresult Allocations::CreateArray(Call call, const Created* handle,
                                  const CUDA_ARRAY3D_DESCRIPTOR* shape, unsigned levels) {
  Card* card = account_.Find(CurrentDevice());
  if (card == nullptr || shape == nullptr) return call();
  Array array{{account_, *card}, CurrentContext()};
  if (!array.charge.Resize(ArrayBytes(*shape, levels))) return CUDA_ERROR_OUT_OF_MEMORY;
  if (const CUresult result = call()) return result;
  const std::lock_guard lock(mutex_);
  arrays_.emplace(*handle, std::move(array));
  return CUDA_SUCCESS;
}

template CUresult Allocations::CreateArray(Call, const CUarray*, const CUDA_ARRAY3D_DESCRIPTOR*,
                                           unsigned);
template CUresult Allocations::CreateArray(Call, const CUmipmappedArray*,
                                           const CUDA_ARRAY3D_DESCRIPTOR*, unsigned);

CUresult Allocations::DestroyArray(Call call, void* array) { return Remove(call, arrays_, array); }

CUresult Allocations::Create(Call call, const Handle* handle, std::size_t bytes,
                             const CUmemAllocationProp* properties) {
  // There may be no context, and the memory may be the host's.
  Card* card = properties != nullptr ? account_.Find(DeviceAt(properties->location)) : nullptr;
  if (card == nullptr) return call();
  auto charge = std::make_shared<Charge>(account_, *card);
  if (!charge->Resize(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (const CUresult result = call()) return result;
  const std::lock_guard lock(mutex_);
  handles_.emplace(*handle, std::move(charge));
  return CUDA_SUCCESS;
}

CUresult Allocations::Retain(Call call, const Handle* handle, const void* address) {
  if (const CUresult result = call()) return result;
  const auto inside = reinterpret_cast<CUdeviceptr>(address);
  const std::lock_guard lock(mutex_);
  if (const auto after = mappings_.upper_bound(inside); after != mappings_.begin()) {
    const auto& [start, mapping] = *std::prev(after);
    if (inside - start < mapping.bytes) handles_.emplace(*handle, mapping.charge);
  }
  return CUDA_SUCCESS;
}

CUresult Allocations::Release(Call call, Handle handle) { return Remove(call, handles_, handle); }

CUresult Allocations::Map(Call call, CUdeviceptr address, std::size_t bytes, Handle handle) {
  if (const CUresult result = call()) return result;
  const std::lock_guard lock(mutex_);
  if (const auto found = handles_.find(handle); found != handles_.end()) {
    mappings_[address] = {found->second, bytes};
  }
  return CUDA_SUCCESS;
}

CUresult Allocations::Unmap(Call call, CUdeviceptr address, std::size_t bytes) {
  decltype(mappings_) removed;
  std::unique_lock lock(mutex_);
  for (auto next = mappings_.lower_bound(address);
       next != mappings_.end() && next->first - address < bytes;) {
    removed.insert(mappings_.extract(next++));
  }
  lock.unlock();
  const CUresult result = call();
  if (result != CUDA_SUCCESS) {
    lock.lock();
    mappings_.merge(removed);
  }
  return result;
}

void Allocations::NoteContextEnded(CUcontext context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(arrays_, [&](const auto& entry) { return entry.second.context == context; });
  std::erase_if(blocks_, [&](const auto& entry) {
    const auto& [address, block] = entry;
    if (block.context != context) return false;
    Account::Add(*block.card, -static_cast<std::int64_t>(CountPages(address, block.bytes, -1)));
    return true;
  });
}

}  // namespace gpustream::preload
