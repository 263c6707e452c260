// Physical pages that move about in a reserved address range.
//
// The range is cut into slots of one page each. A limit is seldom a whole number of pages, so its
// remainder is held as granules, the smallest pages that the driver has. They go under a block only
// when no full page is left, and their slot then takes nothing but granules until it empties.
#include "memory/pages/pages.hpp"

namespace gpustream {
namespace {

// Each page costs driver calls, and each partly used page wastes memory.
constexpr std::size_t kFewestPages = 2048;

// Page tables need memory of their own, which a full card lacks.
template <typename Call, typename... Args>
void CheckRoom(const Call& call, Args... args) {
  if (!CardGrants(call, args...)) throw CardFull(0);
}

class VirtualPages final : public Pages {
 public:
  VirtualPages(const Context& context, const CUmemAllocationProp& properties,
               std::size_t granularity, std::size_t limit_bytes)
      : Pages(context, Backing::kVirtualMemory, granularity,
              std::max(RoundDown(limit_bytes / kFewestPages, granularity), granularity)),
        driver_(context.driver()),
        properties_(properties),
        // Room for holes, also after the limit has been raised to the whole card.
        span_(RoundUp(std::max(16 * limit_bytes, 4 * context.gpu().total_bytes), page_size_)) {
    driver_.MemAddressReserve(&base_, span_, granularity, 0, 0);
  }

  ~VirtualPages() override {
    const ContextScope scope(context_, std::nothrow);
    driver_.MemAddressFree.Release(base_, span_);
  }

  // Some systems have the attribute and still refuse the calls.
  void TryMapping() {
    set_limit(granularity_);
    try {
      MovePages({0, {}, {{0, granularity_}}}, granularity_);
    } catch (const CardFull&) {
      return;
    } catch (...) {
      ReleaseAll();
      throw;
    }
    ReleaseAll();
  }

  std::optional<PageMoves> FindMoves(Range wanted, std::size_t tail,
                                     const Supply& supply) const override {
    for (const std::size_t offset : {wanted.begin, tail, RoundUp(tail, page_size_)}) {
      if (auto moves = MovesAt({offset, offset + wanted.size()}, supply, false)) return moves;
    }
    const std::size_t offset = RoundUp(tail, page_size_);
    return MovesAt({offset, offset + wanted.size()}, supply, true);
  }

 private:
  // With `repack`, a full page that juts out past the block's end makes way for granules.
  std::optional<PageMoves> MovesAt(Range block, const Supply& supply, bool repack) const {
    if (block.end > span_) return std::nullopt;
    PageMoves moves{block.begin, {}, {}};
    std::vector<Range> movable;
    std::size_t pages = spares_.count(page_size_);
    std::size_t granules = 0;
    if (page_size_ != granularity_) granules = spares_.count(granularity_);
    for (const Range page : supply.movable) {
      if (page.size() != page_size_) {  // always evicted, which frees its slot for a full page
        moves.evict.push_back(page);
        ++granules;
      } else if (!page.Overlaps(block)) {
        movable.push_back(page);
      } else if (repack && page.end > block.end) {
        moves.evict.push_back(page);
        ++pages;
      }
    }
    const std::vector<Range> evicted = moves.evict;
    const auto stays = [&](const auto& page) {
      return !std::ranges::binary_search(evicted, page.first, {}, &Range::begin);
    };

    // Spares come first, then new memory, then a move.
    std::size_t new_bytes = std::min(headroom(), supply.card_bytes);
    const auto draw = [&](std::size_t& spare_count, std::size_t size) {
      if (spare_count > 0) {
        --spare_count;
      } else if (new_bytes >= size) {
        new_bytes -= size;
      } else if (size == page_size_ && !movable.empty()) {
        moves.evict.push_back(movable.back());
        movable.pop_back();
      } else {
        return false;
      }
      return true;
    };

    for (std::size_t slot = RoundDown(block.begin, page_size_); slot < block.end;
         slot += page_size_) {
      const auto first = mapped_.lower_bound(slot);
      const auto last = mapped_.lower_bound(slot + page_size_);
      if (first != last && first->second.size == page_size_ && stays(*first)) continue;
      if (std::none_of(first, last, stays) && draw(pages, page_size_)) {
        moves.map.push_back({slot, slot + page_size_});
        continue;
      }
      for (std::size_t offset = std::max(slot, RoundDown(block.begin, granularity_));
           offset < std::min(slot + page_size_, block.end); offset += granularity_) {
        if (const auto page = mapped_.find(offset); page != mapped_.end() && stays(*page)) continue;
        if (!draw(granules, granularity_)) return std::nullopt;
        moves.map.push_back({offset, offset + granularity_});
      }
    }
    return moves;
  }

  std::size_t NextFillSize() const override {
    return headroom() >= page_size_ ? page_size_ : granularity_;
  }

  std::vector<Range> HomesForSpares() const override {
    std::vector<Range> homes;
    const std::size_t count = spares_.count(page_size_);
    for (std::size_t slot = 0; homes.size() < count && slot < span_; slot += page_size_) {
      if (mapped_.lower_bound(slot) == mapped_.lower_bound(slot + page_size_)) {
        homes.push_back({slot, slot + page_size_});
      }
    }
    return homes;
  }

  std::optional<std::uint64_t> Create(std::size_t size) override {
    CUmemGenericAllocationHandle handle = 0;
    if (!CardGrants(driver_.MemCreate, &handle, size, &properties_, 0)) return std::nullopt;
    return handle;
  }

  void Release(std::uint64_t handle) override { driver_.MemRelease(handle); }

  CUdeviceptr Map(Range range, std::uint64_t handle) override {
    CheckRoom(driver_.MemMap, base_ + range.begin, range.size(), 0, handle, 0);
    return base_ + range.begin;
  }

  void GrantAccess(Range range) override {
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CheckRoom(driver_.MemSetAccess, base_ + range.begin, range.size(), &access, 1);
  }

  void Unmap(Range range) override { driver_.MemUnmap(base_ + range.begin, range.size()); }

  const Driver& driver_;
  const CUmemAllocationProp properties_;
  const std::size_t span_;
  CUdeviceptr base_ = 0;
};

}  // namespace

std::unique_ptr<Pages> Pages::OfVirtualMemory(const Context& context, std::size_t limit_bytes) {
  const Driver& driver = context.driver();
  const CUdevice device = context.gpu().device;
  const ContextScope scope(context);
  if (ReadAttribute(driver, device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0) {
    return nullptr;
  }
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device;
  properties.allocFlags.gpuDirectRDMACapable =
      ReadAttribute(driver, device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
  const auto open = [&] {
    std::size_t granularity = 0;
    driver.MemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    auto pages = std::make_unique<VirtualPages>(context, properties, granularity,
                                                std::min(limit_bytes, context.gpu().total_bytes));
    pages->TryMapping();
    return pages;
  };
  if (properties.allocFlags.gpuDirectRDMACapable != 0) {
    try {
      return open();
    } catch (const DriverError& error) {
      // Some drivers report RDMA and then refuse such pages, with one code or another.
      if (IsSticky(error.code())) throw;
      properties.allocFlags.gpuDirectRDMACapable = 0;
    }
  }
  try {
    return open();
  } catch (const DriverError& error) {
    // Out of memory here means out of addresses, as under `ulimit -v`.
    if (error.code() == CUDA_ERROR_NOT_SUPPORTED || error.code() == CUDA_ERROR_NOT_PERMITTED ||
        error.code() == CUDA_ERROR_OUT_OF_MEMORY) {
      return nullptr;
    }
    throw;
  }
}

}  // namespace gpustream
