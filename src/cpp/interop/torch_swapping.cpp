// Memory that PyTorch took in a swappable block, and would use where its device may be asleep.
#include <bit>

#include "interop/observer.hpp"
#include "interop/torch_pools.hpp"
#include "memory/chunks.hpp"
#include "stream/registry.hpp"

namespace gpustream {

std::optional<Loan> TorchPools::FindLoan(void* pointer) {
  if (auto loan = Loans::Get().FindArray(TorchDriver(), std::bit_cast<CUdeviceptr>(pointer))) {
    return loan;
  }
  const std::lock_guard lock(mutex_);
  const Segment* segment = FindSegment(pointer);
  return segment != nullptr ? std::optional(segment->loan) : std::nullopt;
}

void TorchPools::KeepIfReused(void* pointer, const VirtualDevice* pools_device) {
  const std::optional<Loan> loan = FindLoan(pointer);
  if (!loan || !loan->chunk->swappable) return;
  const Route* block = OpenBlock::InThisThread(loan->gpu->driver(), loan->gpu->ordinal());
  const VirtualDevice* user = block != nullptr ? block->device.get() : pools_device;
  if (user != nullptr && user->allocator == loan->allocator && IsSwappableNow(*user)) return;
  CallWithoutGil([&] { loan->allocator->Keep(loan->chunk); });
}

void TorchPools::KeepSharedWorkspaces(const VirtualDevice& device) {
  if (torch::FindNative() == nullptr || TorchDriverIfLoaded() != &device.gpu().driver()) return;
  torch::VisitBlasWorkspaces([&](CUstream stream, void* workspace) {
    const std::optional<Loan> loan = FindLoan(workspace);
    if (!loan || loan->allocator != device.allocator || !loan->chunk->swappable) return;
    const auto ours = StreamRegistry::Get().Find(TorchDriver(), stream);
    if (ours && Routes::Get().PayerOf(*ours).get() == &device) return;
    loan->allocator->Keep(loan->chunk);
  });
}

}  // namespace gpustream
