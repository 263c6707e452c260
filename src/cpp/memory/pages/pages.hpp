// The memory behind the blocks: pages taken from the driver, each under a range of offsets.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "memory/allocator.hpp"
#include "memory/order/lane.hpp"

namespace gpustream {

struct Page {
  std::size_t size = 0;
  std::uint64_t handle = 0;  // a physical handle, or a region's address
  CUdeviceptr address = 0;
  bool accessible = false;
  // No new block may lie on a withheld page, so `guard` is all the work that can still touch it.
  bool withheld = false;
  Tickets guard;
};

// What moves may draw on besides the spare pages.
struct Supply {
  std::size_t card_bytes = 0;
  std::vector<Range> movable;  // pages under no live block, in order
};

// How to put memory under a block at `offset`.
struct PageMoves {
  std::size_t offset = 0;
  std::vector<Range> evict;
  std::vector<Range> map;  // a page each, in order
};

// The driver had no memory for a page, after giving `granted_bytes` for the same block.
struct CardFull : OutOfMemoryError {
  explicit CardFull(std::size_t granted)
      : OutOfMemoryError("the card ran out of memory"), granted_bytes(granted) {}
  std::size_t granted_bytes;
};

// Makes a driver call that needs memory. False if the card is full; any other failure throws.
template <typename Call, typename... Args>
[[nodiscard]] bool CardGrants(const Call& call, Args... args) {
  const CUresult result = call.Try(args...);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return false;
  call.Check(result);
  return true;
}

// It never holds more than its capacity, and stays consistent when a driver call fails. The caller
// sees to it that no work can touch a page that is evicted.
class Pages {
 public:
  // They hold nothing yet. The first is null if the driver or the GPU lacks virtual memory.
  static std::unique_ptr<Pages> OfVirtualMemory(const Context& context, std::size_t limit_bytes);
  static std::unique_ptr<Pages> OfRegions(const Context& context);

  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  virtual ~Pages() = default;

  // The device address of a range that lies on open pages, else 0.
  CUdeviceptr Translate(Range range) const noexcept {
    if (range.end <= first_run_.range.end) return first_run_.address + range.begin;
    const auto run = RunAfter(range.begin);
    if (run == runs_.end() || run->range.begin > range.begin || run->range.end < range.end)
      return 0;
    return run->address + (range.begin - run->range.begin);
  }
  // The first offset in `hole` where Translate would succeed for `size` bytes.
  std::optional<std::size_t> FindBacked(Range hole, std::size_t size) const noexcept;

  // For a block at `wanted` or, failing that, at `tail` or above.
  virtual std::optional<PageMoves> FindMoves(Range wanted, std::size_t tail,
                                             const Supply& supply) const = 0;
  // Afterwards the block of `size` bytes lies on open pages. May throw CardFull.
  void MovePages(const PageMoves& moves, std::size_t size);

  // Turns pages into spares.
  void Evict(std::span<const Range> pages);
  // Gives a spare back to the driver, if there is one and more than `floor_bytes` is reserved.
  bool ReleaseSpare(std::size_t floor_bytes);
  // Creates spares until the capacity is reached, unless growing. False if the card runs out first.
  bool Fill();
  // Puts the spares where blocks will find them.
  void MapSpares();
  // Call it before destruction.
  void ReleaseAll() noexcept;

  // Call Reindex after a change to `withheld`.
  std::map<std::size_t, Page>& mapped() noexcept { return mapped_; }
  void Reindex();

  void set_limit(std::size_t limit_bytes) noexcept {
    capacity_ = RoundDown(limit_bytes, granularity_);
  }
  void set_growing(bool growing) noexcept { growing_ = growing; }
  bool growing() const noexcept { return growing_; }
  Backing backing() const noexcept { return backing_; }
  std::size_t granularity() const noexcept { return granularity_; }
  std::size_t page_size() const noexcept { return page_size_; }
  std::size_t capacity() const noexcept { return capacity_; }
  std::size_t reserved() const noexcept { return reserved_; }
  std::size_t headroom() const noexcept { return capacity_ - std::min(capacity_, reserved_); }
  std::size_t spare_bytes() const noexcept;
  std::uint64_t remaps() const noexcept { return remaps_; }

 protected:
  Pages(const Context& context, Backing backing, std::size_t granularity, std::size_t page_size)
      : context_(context), granularity_(granularity), page_size_(page_size), backing_(backing) {}

  const Context& context_;
  const std::size_t granularity_;
  const std::size_t page_size_;
  std::map<std::size_t, Page> mapped_;                // by offset
  std::multimap<std::size_t, std::uint64_t> spares_;  // handles by size

 private:
  // Open pages that follow each other in offsets and in addresses.
  struct Run {
    Range range;
    CUdeviceptr address = 0;
  };

  // Nothing if the card is full.
  virtual std::optional<std::uint64_t> Create(std::size_t size) = 0;
  virtual void Release(std::uint64_t handle) = 0;
  virtual CUdeviceptr Map(Range range, std::uint64_t handle) = 0;
  virtual void GrantAccess(Range /*range*/) {}
  virtual void Unmap(Range /*range*/) {}
  virtual std::size_t NextFillSize() const = 0;
  virtual std::vector<Range> HomesForSpares() const = 0;

  std::vector<Run>::const_iterator RunAfter(std::size_t offset) const noexcept {
    return std::ranges::partition_point(runs_,
                                        [&](const Run& run) { return run.range.end <= offset; });
  }
  bool CreateSpare(std::size_t size);
  void CreateMissing(std::span<const Range> pages);
  void MapAll(std::span<const Range> pages);
  void Open(Range range);

  Run first_run_;  // empty unless it begins at offset 0
  std::vector<Run> runs_;
  const Backing backing_;
  bool growing_ = true;
  std::size_t capacity_ = 0;
  std::size_t reserved_ = 0;
  std::uint64_t remaps_ = 0;
};

}  // namespace gpustream
