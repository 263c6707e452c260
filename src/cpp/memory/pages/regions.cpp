// The fallback without virtual memory: each page is a cuMemAlloc region of its own size.
#include "memory/pages/pages.hpp"

namespace gpustream {
namespace {

constexpr std::size_t kGranularity = std::size_t{2} << 20;

class Regions final : public Pages {
 public:
  explicit Regions(const Context& context)
      : Pages(context, Backing::kRegions, kGranularity, kGranularity) {}

  std::optional<PageMoves> FindMoves(Range wanted, std::size_t tail,
                                     const Supply& supply) const override {
    if (const auto after = mapped_.upper_bound(wanted.begin); after != mapped_.begin()) {
      const auto& [offset, region] = *std::prev(after);
      if (wanted.end <= offset + region.size) return PageMoves{wanted.begin, {}, {}};
    }
    const std::size_t needed = RoundUp(wanted.size(), kGranularity);
    std::size_t room = std::min(headroom(), supply.card_bytes) + spare_bytes();
    PageMoves moves{RoundUp(tail, kGranularity), {}, {}};
    if (room < needed) moves.evict = supply.movable;
    for (const Range region : moves.evict) room += region.size();
    if (room < needed) return std::nullopt;

    for (const auto& [offset, region] : mapped_) {
      if (!std::ranges::binary_search(moves.evict, offset, {}, &Range::begin)) {
        moves.offset = std::max(moves.offset, offset + region.size);
      }
    }
    // Growing by a quarter keeps the regions few.
    const std::size_t size = growing() ? std::clamp(reserved() / 4, needed, room) : room;
    moves.map.push_back({moves.offset, moves.offset + RoundDown(size, kGranularity)});
    return moves;
  }

 private:
  std::size_t NextFillSize() const override { return headroom(); }

  std::vector<Range> HomesForSpares() const override {
    std::vector<Range> homes;
    std::size_t end = mapped_.empty() ? 0 : mapped_.rbegin()->first + mapped_.rbegin()->second.size;
    for (const auto& [size, address] : spares_) {
      homes.push_back({end, end + size});
      end += size;
    }
    return homes;
  }

  std::optional<std::uint64_t> Create(std::size_t size) override {
    CUdeviceptr address = 0;
    if (!CardGrants(context_.driver().MemAlloc, &address, size)) return std::nullopt;
    return address;
  }

  void Release(std::uint64_t address) override { context_.driver().MemFree(address); }

  CUdeviceptr Map(Range /*range*/, std::uint64_t address) override { return address; }
};

}  // namespace

std::unique_ptr<Pages> Pages::OfRegions(const Context& context) {
  return std::make_unique<Regions>(context);
}

}  // namespace gpustream
