// Physical pages, mapped into reserved address ranges.
//
// A limit is seldom a whole number of pages, so its remainder is held as granules, the smallest
// pages that the driver has.
#include <utility>

#include "memory/pages/aliases.hpp"
#include "memory/peers.hpp"

namespace gpustream {
namespace {

// Each page costs driver calls, and each partly used page wastes memory.
constexpr std::size_t kFewestPages = 2048;
// A swap's driver calls are hidden behind its copies if a page takes about a millisecond to copy.
// A larger one would delay the first upload, which has to wait for the first download.
constexpr std::size_t kSwappablePageBytes = std::size_t{32} << 20;
// A swappable page is at least this part of all before it, or of what is left of the cap if that is
// less. So there are few pages, and little is wasted.
constexpr std::size_t kSwappableGrowth = 16;

class VirtualPages final : public Pages {
 public:
  VirtualPages(const Context& context, const CUmemAllocationProp& properties,
               const std::vector<CUdevice>& users, std::size_t granularity, std::size_t limit_bytes)
      : Pages(context, granularity),
        properties_(properties),
        page_size_(std::max(RoundDown(limit_bytes / kFewestPages, granularity), granularity)),
        mapper_(context.driver(), granularity, users) {
    Reserve(std::max(RoundDown(limit_bytes, granularity), granularity));
  }

  // It reserves addresses only when it needs them.
  VirtualPages(const Context& context, const CUmemAllocationProp& properties, Mapper mapper,
               std::size_t granularity)
      : Pages(context, granularity),
        properties_(properties),
        page_size_(RoundUp(kSwappablePageBytes, granularity)),
        mapper_(std::move(mapper)),
        is_swappable_(true) {}

  ~VirtualPages() override {
    if (reservations_.empty()) return;
    const ContextScope scope(context_, std::nothrow);
    for (const auto& [runs, alias] : aliases_.all()) mapper_.Free(alias.addresses);
    for (const Range reservation : reservations_) mapper_.Free(reservation);
  }

  // Some systems have the attribute and still refuse the calls.
  void TryMapping() {
    try {
      CreateSpares(granularity_, granularity_);
      MapSpares(0);
    } catch (const CardFull&) {  // NOLINT(bugprone-empty-catch): a full card proves nothing
    } catch (...) {
      ReleaseAll();
      throw;
    }
    ReleaseAll();
  }

  std::unique_ptr<Pages> MakeSwappable() const override {
    if (integrated_) return nullptr;  // its memory is the host's
    return std::make_unique<VirtualPages>(context_, properties_, mapper_, granularity_);
  }

  Backing backing() const noexcept override { return Backing::kVirtualMemory; }
  Aliases* aliases() noexcept override { return is_swappable_ ? nullptr : &aliases_; }

  bool CanExtend(CUdeviceptr address, std::size_t bytes) const override {
    const std::size_t in_pages = std::min(RoundUp(bytes, page_size_), std::max(headroom(), bytes));
    return IsVacant({address, address + in_pages});
  }

  void ReserveAddresses(std::size_t bytes) override {
    const ContextScope scope(context_);
    FindVacancy(bytes);
  }

  Run MapSpares(CUdeviceptr address) override {
    const ContextScope scope(context_);
    const std::size_t bytes = spare_bytes();
    const bool joined = IsVacant({address, address + bytes});
    if (!joined) address = FindVacancy(bytes);
    Range range{address, address};
    try {
      for (; !spares_.empty(); spares_.erase(spares_.begin())) {
        const Page page{spares_.begin()->first, spares_.begin()->second};
        mapper_.Map(range.end, page);
        mapped_.emplace(range.end, page);
        range.end += page.size;
      }
      mapper_.GrantAccess(range);
    } catch (...) {
      CleanUp([&] {
        while (range.size() > 0) {
          const std::size_t size = mapped_.at(range.begin).size;
          Evict(std::exchange(range.begin, range.begin + size));
        }
      });
      throw;
    }
    return {range, joined};
  }

 private:
  // Twice the size leaves room for the gaps that trimming makes. Some systems have few addresses.
  CUdeviceptr Reserve(std::size_t needed) {
    reservations_.reserve(reservations_.size() + 1);
    for (const std::size_t size :
         {2 * needed, RoundUp(needed + needed / 8, granularity_), needed}) {
      if (const auto range = mapper_.Reserve(size)) return reservations_.emplace_back(*range).begin;
    }
    throw AddressesRefused();
  }

  // Whether it is unmapped, and in the same reservation as the byte before it.
  bool IsVacant(Range range) const {
    const auto holds_it = [&](Range r) { return r.begin < range.begin && range.end <= r.end; };
    const auto next = mapped_.lower_bound(range.begin);
    return std::ranges::any_of(reservations_, holds_it) &&
           (next == mapped_.end() || next->first >= range.end);
  }

  // The start of the widest gap, where later pages have room to follow.
  CUdeviceptr FindVacancy(std::size_t bytes) {
    Range widest;
    for (const Range reservation : reservations_) {
      std::size_t begin = reservation.begin;
      for (auto page = mapped_.lower_bound(begin);; ++page) {
        const bool is_last = page == mapped_.end() || page->first >= reservation.end;
        const Range gap{begin, is_last ? reservation.end : page->first};
        if (gap.size() > widest.size()) widest = gap;
        if (is_last) break;
        begin = page->first + page->second.size;
      }
    }
    if (widest.size() >= bytes) return widest.begin;
    const std::size_t may_follow =
        std::min(headroom(), RoundDown(context_.gpu().total_bytes, granularity_));
    try {
      return Reserve(bytes + may_follow);
    } catch (const AddressesRefused&) {
      return Reserve(bytes);
    }
  }

  std::size_t NextPageSize(std::size_t needed, std::size_t room) const override {
    if (!is_swappable_) return room >= page_size_ ? page_size_ : granularity_;
    const std::size_t wanted =
        std::max(needed, std::min(reserved(), headroom()) / kSwappableGrowth);
    return std::min({RoundUp(wanted, granularity_), page_size_, room});
  }

  std::optional<std::uint64_t> Create(std::size_t size) override {
    CUmemGenericAllocationHandle handle = 0;
    if (!CardGrants(context_.driver().MemCreate, &handle, size, &properties_, 0))
      return std::nullopt;
    return handle;
  }

  void Release(std::uint64_t handle) override { context_.driver().MemRelease(handle); }

  void Unmap(Range page) override {
    aliases_.UnmapAllOn(page);
    mapper_.Unmap(page);
  }

  void Map(CUdeviceptr address, Page page) override { mapper_.Map(address, page); }
  void GrantAccess(Range page) override { mapper_.GrantAccess(page); }

  const CUmemAllocationProp properties_;
  const std::size_t page_size_;
  const Mapper mapper_;
  const bool is_swappable_ = false;
  Aliases aliases_{mapper_, mapped_};
  std::vector<Range> reservations_;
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
  // Libraries switch peer access on without telling us, so every peer has it from the start.
  std::vector<CUdevice> users = PeersOf(context);
  users.insert(users.begin(), device);
  for (;;) {
    try {
      std::size_t granularity = 0;
      driver.MemGetAllocationGranularity(&granularity, &properties,
                                         CU_MEM_ALLOC_GRANULARITY_MINIMUM);
      auto pages = std::make_unique<VirtualPages>(context, properties, users, granularity,
                                                  std::min(limit_bytes, context.gpu().total_bytes));
      pages->TryMapping();
      return pages;
    } catch (const AddressesRefused&) {
      return nullptr;
    } catch (const DriverError& error) {
      if (IsSticky(error.code())) throw;
      // Some drivers report RDMA or a peer and then refuse it, with one code or another.
      if (std::exchange(properties.allocFlags.gpuDirectRDMACapable, 0) != 0) continue;
      if (users.size() > 1) {
        users.resize(1);
        continue;
      }
      if (error.code() == CUDA_ERROR_NOT_SUPPORTED || error.code() == CUDA_ERROR_NOT_PERMITTED) {
        return nullptr;
      }
      throw;
    }
  }
}

}  // namespace gpustream
