#include "memory/pages/pages.hpp"

#include <utility>

namespace gpustream {

Pages::Pages(const Context& context, std::size_t granularity)
    : context_(context),
      granularity_(granularity),
      integrated_(ReadAttribute(context.driver(), context.gpu().device,
                                CU_DEVICE_ATTRIBUTE_INTEGRATED) != 0) {}

void Pages::CreateSpares(std::size_t needed, std::size_t room) {
  const ContextScope scope(context_);
  for (std::size_t granted = 0; granted < needed;) {
    const std::size_t size = NextPageSize(needed - granted, room - granted);
    if (!CreateSpare(size)) throw CardFull(granted);
    granted += size;
  }
}

bool Pages::Fill() {
  if (growing_ || headroom() == 0) return true;
  const ContextScope scope(context_);
  while (headroom() > 0) {
    if (!CreateSpare(NextPageSize(headroom(), headroom()))) return false;
  }
  return true;
}

bool Pages::CreateSpare(std::size_t size) {
  const std::optional<std::uint64_t> handle = Create(size);
  if (!handle) return false;
  spares_.emplace(size, *handle);
  reserved_ += size;
  return true;
}

void Pages::Evict(CUdeviceptr address) {
  const Page page = mapped_.at(address);
  if (page.is_away) {
    reserved_ -= page.size;
    away_ -= page.size;
  } else {
    Unmap({address, address + page.size});
    spares_.emplace(page.size, page.handle);
  }
  mapped_.erase(address);
}

void Pages::Vacate(CUdeviceptr address) {
  Page& page = mapped_.at(address);
  if (page.is_away) return;
  const ContextScope scope(context_);
  Unmap({address, address + page.size});
  page.is_away = true;
  away_ += page.size;
  Release(page.handle);
}

bool Pages::TryRefill(CUdeviceptr address) {
  Page& page = mapped_.at(address);
  const ContextScope scope(context_);
  try {
    if (page.is_away) {
      const std::optional<std::uint64_t> handle = Create(page.size);
      if (!handle) return false;
      try {
        Map(address, {page.size, *handle});
      } catch (...) {
        CleanUp([&] { Release(*handle); });
        throw;
      }
      page = {page.size, *handle};
      away_ -= page.size;
    }
    GrantAccess({address, address + page.size});
    return true;
  } catch (const CardFull&) {
    return false;
  }
}

bool Pages::ReleaseSpare(std::size_t floor_bytes) {
  if (spares_.empty() || reserved_ <= floor_bytes) return false;
  const ContextScope scope(context_);
  // A release is never tried twice: it may have reported an earlier call's error.
  const auto smallest = spares_.extract(std::prev(spares_.end()));
  reserved_ -= smallest.key();
  Release(smallest.mapped());
  return true;
}

void Pages::CountAsSurplus(CUdeviceptr address) {
  reserved_ -= mapped_.at(address).size;
  surplus_ += mapped_.at(address).size;
}

void Pages::CountAsReserved(CUdeviceptr address) {
  reserved_ += mapped_.at(address).size;
  surplus_ -= mapped_.at(address).size;
}

void Pages::ReleaseSurplus(CUdeviceptr address) {
  const ContextScope scope(context_);
  const Page page = mapped_.at(address);
  Unmap({address, address + page.size});
  mapped_.erase(address);
  surplus_ -= page.size;
  CleanUp([&] { Release(page.handle); });
}

void Pages::ReleaseAll() noexcept {
  reserved_ += std::exchange(surplus_, 0);
  // A second round finishes the job after a passing failure.
  for (int round = 0; round < 2 && reserved_ > 0; ++round) {
    CleanUp([&] {
      const ContextScope scope(context_);
      while (!mapped_.empty()) Evict(mapped_.begin()->first);
      while (ReleaseSpare(0)) continue;
    });
  }
}

Range Pages::WholePagesIn(Range range) const noexcept {
  const auto first = mapped_.lower_bound(range.begin);
  if (first == mapped_.end() || first->first + first->second.size > range.end) return {};
  const auto& [address, last] = *std::prev(mapped_.lower_bound(range.end));
  return {first->first, address + last.size == range.end ? range.end : address};
}

Range Pages::PagesUnder(Range range) const noexcept {
  const auto& [address, last] = *std::prev(mapped_.lower_bound(range.end));
  return {std::prev(mapped_.upper_bound(range.begin))->first, address + last.size};
}

// An integrated GPU counts the host's page cache as used, though that makes way.
std::size_t Pages::ReadCardBytes() const {
  const std::size_t total_bytes = context_.gpu().total_bytes;
  return integrated_ ? total_bytes - std::min(total_bytes, held_bytes()) : context_.ReadFreeBytes();
}

std::size_t Pages::spare_bytes() const noexcept {
  std::size_t bytes = 0;
  for (const auto& [size, handle] : spares_) bytes += size;
  return bytes;
}

}  // namespace gpustream
