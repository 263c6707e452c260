// The memory behind the arena: pages taken from the driver, each at an address of its own.
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "memory/allocator.hpp"
#include "memory/chunks.hpp"

namespace gpustream {

class Aliases;

struct Page {
  std::size_t size = 0;
  std::uint64_t handle = 0;  // a physical handle, or a region's address
  bool is_away = false;      // it keeps its address and counts as reserved, but has no memory
};

// The driver had no memory for a page or a page table, after giving `granted_bytes`.
struct CardFull : OutOfMemoryError {
  explicit CardFull(std::size_t granted)
      : OutOfMemoryError("the card ran out of memory"), granted_bytes(granted) {}
  std::size_t granted_bytes;
};

// The driver would not reserve an address range.
struct AddressesRefused : CardFull {
  AddressesRefused() : CardFull(0) {}
};

// Makes a driver call that needs memory. False if the card is full; any other failure throws.
template <typename Call, typename... Args>
[[nodiscard]] bool CardGrants(const Call& call, Args... args) {
  const CUresult result = call.Try(args...);
  // WSL2 reports a full card as "not ready", which these calls have no other reason to return.
  if (result == CUDA_ERROR_OUT_OF_MEMORY || result == CUDA_ERROR_NOT_READY) return false;
  call.Check(result);
  return true;
}

// It never reserves more than its capacity, and stays consistent when a driver call fails. A page
// is either mapped or a spare. The caller sees to it that no work can touch a page that is evicted.
class Pages {
 public:
  // Pages that were mapped side by side.
  struct Run {
    Range range;
    bool joined;  // to the pages that end where it begins
  };

  // They hold nothing yet. The first is null if the driver or the GPU lacks virtual memory.
  static std::unique_ptr<Pages> OfVirtualMemory(const Context& context, std::size_t limit_bytes);
  static std::unique_ptr<Pages> OfRegions(const Context& context);

  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  virtual ~Pages() = default;

  // Empty pages of the same GPU that can be vacated: large ones, without aliases. Null if the GPU
  // cannot have any.
  virtual std::unique_ptr<Pages> MakeSwappable() const { return nullptr; }

  virtual Backing backing() const noexcept = 0;
  // Null if a page cannot have a second address.
  virtual Aliases* aliases() noexcept { return nullptr; }
  // Whether `bytes` of new pages could be joined to those that end at `address`.
  virtual bool CanExtend(CUdeviceptr /*address*/, std::size_t /*bytes*/) const { return false; }

  // Sees to it that `bytes` of new pages will find addresses, or throws AddressesRefused.
  virtual void ReserveAddresses(std::size_t /*bytes*/) {}

  // Creates spares for a chunk of `needed` bytes, within `room`, or else throws CardFull.
  void CreateSpares(std::size_t needed, std::size_t room);
  // Creates spares until the capacity is reached, unless growing. False if the card runs out first.
  bool Fill();
  // Maps one or more spares, after `address` if they fit there. May throw CardFull.
  virtual Run MapSpares(CUdeviceptr address) = 0;
  // Makes a spare of the page at `address`.
  void Evict(CUdeviceptr address);
  // Gives a spare back to the driver, if there is one and more than `floor_bytes` is reserved.
  bool ReleaseSpare(std::size_t floor_bytes);
  // A surplus page is still mapped, but no longer counts as reserved.
  void CountAsSurplus(CUdeviceptr address);
  void CountAsReserved(CUdeviceptr address);
  void ReleaseSurplus(CUdeviceptr address);
  // Gives a page's memory back to the driver and keeps its address, unless that is done.
  void Vacate(CUdeviceptr address);
  // Gives it memory again, unless it has some. False if the card is full.
  bool TryRefill(CUdeviceptr address);
  // Call it before destruction.
  void ReleaseAll() noexcept;

  // The part of `range` that is whole pages, and the pages that it touches.
  Range WholePagesIn(Range range) const noexcept;
  Range PagesUnder(Range range) const noexcept;
  // What the card may still give. An integrated GPU can only be tried.
  std::size_t ReadCardBytes() const;

  void set_limit(std::size_t limit_bytes) noexcept {
    capacity_ = RoundDown(limit_bytes, granularity_);
  }
  void set_growing(bool growing) noexcept { growing_ = growing; }
  bool growing() const noexcept { return growing_; }
  const std::map<std::size_t, Page>& mapped() const noexcept { return mapped_; }
  std::size_t granularity() const noexcept { return granularity_; }
  std::size_t capacity() const noexcept { return capacity_; }
  std::size_t reserved() const noexcept { return reserved_; }
  std::size_t surplus() const noexcept { return surplus_; }
  std::size_t away_bytes() const noexcept { return away_; }
  // All that it has on the card, if no page is away.
  std::size_t held_bytes() const noexcept { return reserved_ + surplus_; }
  std::size_t headroom() const noexcept { return capacity_ - std::min(capacity_, reserved_); }
  std::size_t spare_bytes() const noexcept;
  // Without the surplus.
  std::size_t mapped_bytes() const noexcept { return reserved_ - spare_bytes(); }

 protected:
  Pages(const Context& context, std::size_t granularity);

  const Context& context_;
  const std::size_t granularity_;
  const bool integrated_;
  std::map<std::size_t, Page> mapped_;                                // by address
  std::multimap<std::size_t, std::uint64_t, std::greater<>> spares_;  // handles, largest first

 private:
  // The size of the next page, when `needed` bytes are still missing.
  virtual std::size_t NextPageSize(std::size_t needed, std::size_t room) const = 0;
  // Nothing if the card is full.
  virtual std::optional<std::uint64_t> Create(std::size_t size) = 0;
  virtual void Release(std::uint64_t handle) = 0;
  virtual void Unmap(Range /*page*/) {}
  virtual void Map(CUdeviceptr /*address*/, Page /*page*/) {}
  virtual void GrantAccess(Range /*page*/) {}

  bool CreateSpare(std::size_t size);

  std::atomic<bool> growing_ = true;  // neighbours read it without the lock
  std::size_t capacity_ = 0;
  std::size_t reserved_ = 0;
  std::size_t surplus_ = 0;
  std::size_t away_ = 0;
};

}  // namespace gpustream
