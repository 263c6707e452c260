#include "memory/swap/swappable.hpp"

#include <ranges>

#include "memory/census.hpp"
#include "memory/waiter.hpp"
#include "stream/stream_set.hpp"

namespace gpustream {
namespace {

std::size_t SumOfSizes(const std::vector<Range>& ranges) {
  std::size_t bytes = 0;
  for (const Range range : ranges) bytes += range.size();
  return bytes;
}

}  // namespace

Swappable::Swappable(Heap& main, std::unique_ptr<Pages> pages, const AllocatorOptions& options,
                     std::string device_title)
    : title(std::move(device_title)),
      rank(options.rank),
      main_(main),
      heap_(std::make_unique<Heap>(main.context(), std::move(pages))),
      streams_(options.streams) {
  heap_->on_free = [this](Range range) {
    Forget(range);
    kept_.erase(range.begin);
  };
  Census::Get().Add(*heap_);
}

Swappable::~Swappable() { DestroyAfterWork(std::move(heap_), title); }

bool Swappable::TryHold(Holder holder, bool gives_way) {
  holder.since = std::chrono::steady_clock::now();
  const std::lock_guard lock(holders_lock_);
  if (is_asleep ? !holder.is_soft : gives_way && is_wanted) return false;
  holders_.push_back(holder);
  ++holds_;
  return true;
}

void Swappable::LetGo(Holder holder) noexcept {
  last_used_at.store(std::chrono::steady_clock::now(), std::memory_order_relaxed);
  const std::lock_guard lock(holders_lock_);
  holders_.erase(std::find(holders_.rbegin(), holders_.rend(), holder).base() - 1);
}

bool Swappable::Has(Holder holder) {
  const std::lock_guard lock(holders_lock_);
  return std::ranges::count(holders_, holder) > 0;
}

std::ptrdiff_t Swappable::CountHolds() {
  const std::lock_guard lock(holders_lock_);
  return std::ranges::count(holders_, false, &Holder::is_soft);
}

bool Swappable::IsHeld(bool even_softly) {
  const std::lock_guard lock(holders_lock_);
  return std::ranges::any_of(holders_, [&](const Holder& holder) {
    return !holder.is_soft || (even_softly && !is_asleep);
  });
}

bool Swappable::HasHoldFromBefore(Deadline time) {
  const std::lock_guard lock(holders_lock_);
  return !holders_.empty() && holders_.front().since < time;
}

void Swappable::Keep(const Chunk& chunk) {
  const std::lock_guard lock(heap_->lock);
  kept_[chunk.address] = heap_->pages().PagesUnder(chunk.range());
}

bool Swappable::IsKept(const Chunk& chunk) {
  const std::lock_guard lock(heap_->lock);
  return kept_.contains(chunk.address);
}

std::size_t Swappable::CountAwayBytes() {
  const std::lock_guard lock(heap_->lock);
  return heap_->pages().away_bytes();
}

std::size_t Swappable::CountMovableBytes() {
  const std::lock_guard lock(heap_->lock);
  return is_closed ? 0 : SumOfSizes(MovablePages());
}

std::size_t Swappable::CountOtherBytes(bool all) {
  const std::lock_guard lock(main_.lock);
  return all ? main_.pages().reserved() : main_.withdrawn_bytes();
}

std::size_t Swappable::CountIdleBytes() const noexcept {
  const MemoryStats stats = main_.counters().Read();
  return stats.reserved_bytes - stats.in_use_bytes;
}

std::size_t Swappable::CountTemporariesToCome() const noexcept {
  const std::size_t reserved_bytes = main_.counters().reserved_bytes.get();
  return std::max(main_.counters().peak_reserved_bytes.get(), reserved_bytes) - reserved_bytes;
}

void Swappable::ReleaseIdlePages() {
  Census::Reclaim(main_);
  Census::Reclaim(*heap_);
}

std::optional<std::uint64_t> Swappable::CheckIdle(Deadline since, bool spares_coroutines) {
  std::unique_lock holders(holders_lock_);
  const std::uint64_t holds = holds_;
  holders.unlock();
  if (IsHeld(spares_coroutines)) return std::nullopt;
  if (const auto streams = streams_.lock(); streams && !streams->IsIdle()) return std::nullopt;
  // A stream that allocated in the other heap ran in a block, and so may read this one.
  for (Heap* heap : {&main_, heap_.get()}) {
    const std::lock_guard lock(heap->lock);
    if (heap->order().IsAnyStreamBusy(heap->context(), heap != &main_)) return std::nullopt;
  }
  if (!HasDefaultStreamPassed(since, holds)) return std::nullopt;
  return holds;
}

bool Swappable::HasDefaultStreamPassed(Deadline since, std::uint64_t holds) {
  const auto stream = GpuStream::FromHandle(heap_->context(), nullptr);
  if (stream->IsCapturing()) return false;
  if (stream->IsIdle()) return true;
  if (default_marked_at_ <= since || default_marked_after_ != holds) {
    if (!default_work_) default_work_.emplace(stream->context());
    const Deadline now = std::chrono::steady_clock::now();
    stream->Record(*default_work_);
    default_marked_at_ = now;
    default_marked_after_ = holds;
  }
  return default_work_->IsDone();
}

bool Swappable::TryClaim(std::uint64_t checked) {
  const std::lock_guard lock(holders_lock_);
  if (holds_ != checked || is_closed) return false;
  is_asleep = true;
  return true;
}

void Swappable::BeginTransit() noexcept {
  const std::lock_guard lock(heap_->lock);
  heap_->in_transit = true;
}

void Swappable::EndTransit() noexcept {
  const std::lock_guard lock(heap_->lock);
  heap_->in_transit = false;
  std::erase_if(absent_, [&](CUdeviceptr page) { return !heap_->pages().mapped().contains(page); });
  is_asleep = !absent_.empty();
  has_left_ = has_left_ && is_asleep;
}

std::vector<Range> Swappable::MovablePages() const {
  std::vector<Range> pages;
  for (const auto& [address, page] : heap_->pages().mapped()) {
    const Range range{address, address + page.size};
    const auto is_on_it = [&](const auto& kept) { return kept.second.Overlaps(range); };
    if (!absent_.contains(address) && std::ranges::none_of(kept_, is_on_it)) pages.push_back(range);
  }
  return pages;
}

// The pages are in order of address, and so is the result.
std::vector<Range> Swappable::LiveRangesOn(const std::vector<Range>& pages) const {
  std::vector<Range> ranges;
  for (const LiveAllocation& live : heap_->LiveAllocations()) {
    const Range chunk{live.address, live.address + live.nbytes};
    for (auto page = std::ranges::upper_bound(pages, chunk.begin, {}, &Range::end);
         page != pages.end() && page->begin < chunk.end; ++page) {
      ranges.push_back({std::max(chunk.begin, page->begin), std::min(chunk.end, page->end)});
    }
  }
  std::ranges::sort(ranges);
  return ranges;
}

std::vector<Range> Swappable::PlanDeparture(std::size_t nbytes, SwapSpace& space) {
  constexpr std::size_t kSlab = SwapSpace::kSlabBytes;
  std::unique_lock lock(heap_->lock);
  std::vector<Range> pages;
  for (std::size_t chosen_bytes = 0; const Range page : MovablePages()) {
    if (chosen_bytes >= nbytes) break;
    chosen_bytes += pages.emplace_back(page).size();
  }
  std::shared_ptr<char> slab = open_slab_.lock();
  std::size_t used = slab ? open_slab_used_ : kSlab;
  const std::size_t slabs_needed =
      RoundUp(used + SumOfSizes(LiveRangesOn(pages)), kSlab) / kSlab - 1;

  lock.unlock();  // pinning is slow. Chunks may be freed meanwhile, but none is allocated
  std::vector<std::shared_ptr<char>> slabs = space.Take(slabs_needed);
  lock.lock();
  for (Range left : LiveRangesOn(pages)) {
    while (left.size() > 0) {
      if (used == kSlab) {
        slab = std::move(slabs.back());
        slabs.pop_back();
        used = 0;
      }
      const Range part{left.begin, left.begin + std::min(left.size(), kSlab - used)};
      saved_[part.begin] = {part, {slab, slab.get() + used}};
      heap_->counters().swapped_bytes.Add(part.size());
      used += part.size();
      left.begin = part.end;
    }
  }
  open_slab_ = slab;
  open_slab_used_ = used;
  for (const Range page : pages) absent_.insert(page.begin);
  return pages;
}

void Swappable::CancelDeparture(Range page) noexcept {
  const std::lock_guard lock(heap_->lock);
  if (heap_->pages().mapped().find(page.begin)->second.is_away) return;
  Forget(page);
  absent_.erase(page.begin);
}

void Swappable::Forget(Range range) noexcept {
  auto saved = saved_.lower_bound(range.begin);
  for (; saved != saved_.end() && saved->first < range.end; saved = saved_.erase(saved)) {
    heap_->counters().swapped_bytes.Subtract(saved->second.range.size());
  }
}

std::vector<Range> Swappable::AbsentPages() {
  const std::lock_guard lock(heap_->lock);
  std::vector<Range> pages;
  for (const auto& [address, page] : heap_->pages().mapped()) {
    if (absent_.contains(address)) pages.push_back({address, address + page.size});
  }
  return pages;
}

std::vector<Swappable::Saved> Swappable::SavedOn(Range page) {
  const std::lock_guard lock(heap_->lock);
  std::vector<Saved> runs;
  for (const auto& [address, saved] :
       std::ranges::subrange(saved_.lower_bound(page.begin), saved_.lower_bound(page.end))) {
    const auto goes_on = [&](const Saved& run) {
      const bool same_slab =
          !run.data.owner_before(saved.data) && !saved.data.owner_before(run.data);
      return same_slab && run.range.end == saved.range.begin;
    };
    if (!runs.empty() && goes_on(runs.back())) {
      runs.back().range.end = saved.range.end;
    } else {
      runs.push_back(saved);
    }
  }
  return runs;
}

void Swappable::Vacate(Range page) {
  const PagesLock lock(*heap_);
  heap_->pages().Vacate(page.begin);
  if (!std::exchange(has_left_, true)) heap_->counters().swap_outs.Add(1);
}

bool Swappable::TryRefill(Range page) {
  const PagesLock lock(*heap_);
  return heap_->pages().TryRefill(page.begin);
}

void Swappable::Arrive() {
  const std::lock_guard lock(heap_->lock);
  Forget({0, SIZE_MAX});
  absent_.clear();
}

}  // namespace gpustream
