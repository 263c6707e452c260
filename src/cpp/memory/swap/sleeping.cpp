// The Allocator's side of swapping.
#include "memory/size_text.hpp"
#include "memory/swap/swapper.hpp"

namespace gpustream {

Hold::~Hold() {
  if (device_ && !InForkedChild()) device_->LetGo(holder_);
}

void Allocator::EnableSwapping() {
  if (swaps()) return;
  if (!swappable_) {
    throw ConfigError(title_ + " cannot have swappable memory: " +
                      (heap_->pages().growing()
                           ? "that needs virtual memory, and a GPU with memory of its own"
                           : "a fixed device holds its whole cap. Give its Slice grow=True"));
  }
  swapper_->Prepare();
  swappable_->is_used = true;
}

bool Allocator::swaps() const noexcept { return swappable_ && swappable_->is_used; }

std::optional<Hold> Allocator::TryHold(GivesWay gives_way) {
  if (!swappable_) return Hold();
  if (gives_way != GivesWay::kNever && swapper_->MayCrowd(*swappable_)) return std::nullopt;
  const Holder holder;
  if (!swappable_->TryHold(holder, gives_way == GivesWay::kToWaitersToo)) return std::nullopt;
  return Hold(swappable_, holder);
}

std::optional<Hold> Allocator::TryHoldSoftly(std::chrono::nanoseconds waited) {
  if (!swappable_) return Hold();
  const Holder holder{.is_soft = true};
  if (!swappable_->TryHold(holder, waited < swapper_->courtesy())) return std::nullopt;
  return Hold(swappable_, holder);
}

bool Allocator::IsAway() const noexcept { return swappable_ && swappable_->is_asleep; }

Hold Allocator::Wake(GivesWay gives_way) {
  RefuseInForkedChild();
  if (!swappable_) return {};
  Swappable& device = *swappable_;
  if (gives_way == GivesWay::kToWaitersToo && !device.Has(Holder())) {
    const Deadline enough = std::chrono::steady_clock::now() + swapper_->courtesy();
    WaitUntil([&] {
      return !device.is_wanted || device.is_asleep || std::chrono::steady_clock::now() >= enough;
    });
  }
  if (auto hold = TryHold(std::min(gives_way, GivesWay::kToOpenBlocks))) return std::move(*hold);
  // Not for long, since a coroutine's task may be queued behind this thread's in a pool.
  return BringBack(swapper_->brief_courtesy(), {});
}

void Allocator::WakeForCoroutine(std::span<const Allocator* const> enclosing) {
  std::vector<const Swappable*> blocked;
  for (const Allocator* each : enclosing) blocked.push_back(each->swappable_.get());
  if (IsAway()) BringBack(std::chrono::nanoseconds::max(), std::move(blocked));
}

Hold Allocator::BringBack(std::chrono::nanoseconds spares_coroutines_for,
                          std::vector<const Swappable*> blocked) {
  Swappable& device = *swappable_;
  Swapper::Request request{.heap = device.heap(),
                           .device = &device,
                           .rank = rank_,
                           .wakes = true,
                           .blocked = std::move(blocked),
                           .spares_coroutines_for = spares_coroutines_for};
  if (const std::optional<std::string> why = swapper_->Serve(request)) {
    const std::size_t nbytes = device.CountAwayBytes();
    ThrowOutOfMemory("bring back " + SizeText(nbytes), Shortage::kCard, nbytes, *why);
  }
  return {swappable_, Holder()};
}

void Allocator::Sleep() {
  RefuseInForkedChild();
  if (!swaps()) return;
  const bool was_awake = !swappable_->is_asleep;
  try {
    swapper_->Sleep(swappable_);
  } catch (const DriverError&) {
    if (was_awake) CleanUp([&] { Wake(); });
    throw;
  }
}

void Allocator::Keep(Chunk* chunk) {
  if (swappable_->IsKept(*chunk)) return;
  const Hold hold = Wake();
  swappable_->Keep(*chunk);
}

std::size_t Allocator::CountOthersSwappableBytes() const {
  return swapper_ && swapper_->is_used() ? swapper_->CountMovableBytes(swappable_.get()) : 0;
}

void Allocator::TrimSwapSpace() {
  if (swapper_) swapper_->space().Trim();
}

std::optional<std::string> Allocator::SwapOutOthers(std::size_t nbytes, bool waits_for_blocks,
                                                    Deadline since) {
  if (!swapper_ || !swapper_->is_used()) return "";
  // The driver may refuse memory that it reports as free.
  const std::size_t spare_bytes = std::max(nbytes, context_->ReadFreeBytes() + 1);
  Swapper::Request request{
      .heap = *heap_,
      .device = swappable_.get(),
      .rank = rank_,
      .spare_bytes = RoundUp(spare_bytes, granularity_bytes()),
      .waits_for_blocks = waits_for_blocks,
      .is_worth_retrying =
          [this, before = Stats().in_use_bytes] { return Stats().in_use_bytes < before; },
      .since = since};
  // The thread of backward() has no hold of its own, but its device's block waits for it.
  if (swappable_) request.blocked.push_back(swappable_.get());
  return swapper_->Serve(request);
}

}  // namespace gpustream
