#include "interop/torch_memory.hpp"

#include <atomic>
#include <bit>

#include "interop/observer.hpp"
#include "interop/torch_private.hpp"

namespace gpustream {
namespace {

std::atomic<const Driver*> torch_driver{nullptr};

void Profile(void* pointer, const Loan& loan, std::int64_t sign) {
  if (!torch::IsProfilingMemory()) return;
  torch::ReportToProfiler(pointer, sign * static_cast<std::int64_t>(loan.charge.nbytes),
                          loan.allocator->Stats().in_use_bytes,
                          static_cast<torch::Gpu>(loan.gpu->ordinal()));
}

// A segment is asked for under PyTorch's lock, so the hook around that call has let go of the GIL.
template <typename Call>
void MayWait(Purpose purpose, Call call) {
  purpose == Purpose::kTensor ? CallWithoutGil(call) : call();
}

Allocation Allocate(const Route& route, std::size_t nbytes, Purpose purpose) {
  Allocator& allocator = *route.device->allocator;
  const Terms terms{IsSwappableNow(*route.device), purpose == Purpose::kTensor};
  if (purpose == Purpose::kGraphSegment) {
    return allocator.AllocateForGraph(nbytes, route.device->stream, terms);
  }
  Allocation allocation = allocator.TryAllocate(nbytes, route.stream, terms);
  if (allocation.chunk == nullptr) {
    MayWait(purpose, [&] { allocation = allocator.Allocate(nbytes, route.stream, terms); });
  }
  return allocation;
}

// A tensor that is dropped where another stream is current was most likely in use there.
void FollowCurrentStream(const Loan& loan) {
  if (!torch::HasCurrentStreams()) return;
  CUstream current = torch::CurrentStream(static_cast<torch::Gpu>(loan.gpu->ordinal()));
  if (current == loan.stream) return;
  if (const auto reader = FindBusyStream(*loan.gpu, current)) {
    loan.allocator->RecordStream(loan.chunk, reader);
  }
}

}  // namespace

const Driver& TorchDriver() {
  if (torch_driver == nullptr) torch_driver = &Driver::Load();
  return *torch_driver;
}

const Driver* TorchDriverIfLoaded() noexcept { return torch_driver; }

Route RouteTo(std::shared_ptr<VirtualDevice> device, CUstream handle) {
  Context& gpu = device->gpu();
  const bool lasts = torch::IsOwnCurrentStream(static_cast<torch::Gpu>(gpu.ordinal()), handle);
  return {std::move(device),
          lasts ? GpuStream::Lasting(gpu, handle) : GpuStream::FromHandle(gpu, handle)};
}

Route FindPayer(int gpu, CUstream stream) {
  const Driver& driver = TorchDriver();
  Routes& routes = Routes::Get();
  if (Route route = routes.OfStream(driver, stream)) return route;
  auto payer = routes.PayerOfOtherStream(driver, gpu, stream, torch::IsInBackward);
  if (!payer) return {};
  Route route = RouteTo(std::move(payer), stream);
  Routes::NoteSideStream(route);
  return route;
}

bool IsSwappableNow(const VirtualDevice& device) {
  if (!device.allocator->swaps()) return false;
  if (const auto is_swappable = OpenBlock::IsSwappableHere(*device.allocator)) return *is_swappable;
  // backward() runs in a thread that is in no block, for one of the blocks that are open.
  return torch::IsInBackward() && Routes::Get().AreBlocksSwappable(device);
}

std::pair<CUdeviceptr, Loan> LendToTorch(const Route& route, std::size_t nbytes, Purpose purpose) {
  VirtualDevice& device = *route.device;
  Allocator& allocator = *device.allocator;
  Context& gpu = device.gpu();
  TorchUsage& usage = TorchUsage::Get();
  const bool for_graph = purpose == Purpose::kGraphSegment;
  usage.CheckLimit(gpu.driver(), gpu.ordinal(), nbytes);
  if (!for_graph) RefuseCapture(*route.stream);
  const Allocation allocation = Allocate(route, nbytes, purpose);
  Loan loan{device.allocator,       allocation.chunk, nbytes, &gpu,
            route.stream->handle(), device.account};
  try {
    // What another thread loads on the default stream is meant for the device's, and it tells
    // nobody.
    if (!for_graph && loan.stream == CU_STREAM_LEGACY) {
      MayWait(purpose, [&] { allocator.RecordStream(allocation.chunk, device.stream); });
    }
    device.NoteStream(loan.stream == CU_STREAM_LEGACY ? nullptr : loan.stream);
    loan.charge = usage.Add(gpu.driver(), gpu.ordinal(), *device.account, nbytes,
                            purpose != Purpose::kTensor);
  } catch (...) {
    allocator.Free(allocation.chunk);
    throw;
  }
  return {allocation.address, std::move(loan)};
}

void TakeBackFromTorch(const Loan& loan) noexcept {
  TorchUsage::Get().Remove(loan.charge);
  loan.allocator->Free(loan.chunk);
}

void RefuseTorch(const OutOfMemoryError& error) {
  NoteRefusal(error);
  torch::ThrowOutOfMemory(error.what());
}

void* AllocateTensor(const Route& route, std::size_t nbytes) {
  auto [address, loan] = LendToTorch(route, nbytes, Purpose::kTensor);
  void* pointer = std::bit_cast<void*>(address);
  Profile(pointer, loan, 1);
  Loans::Get().Add(address, std::move(loan));
  NoteAllocation(*route.device->allocator, address);
  return pointer;
}

bool FreeTensor(void* pointer) noexcept {
  const Driver* driver = torch_driver;
  if (driver == nullptr) return false;
  const std::optional<Loan> loan = Loans::Get().Take(*driver, std::bit_cast<CUdeviceptr>(pointer));
  if (!loan) return false;
  CleanUp([&] { FollowCurrentStream(*loan); });
  TakeBackFromTorch(*loan);
  CleanUp([&] { Profile(pointer, *loan, -1); });
  return true;
}

bool RecordTensor(void* pointer, CUstream stream) {
  const auto loan = Loans::Get().FindArray(TorchDriver(), std::bit_cast<CUdeviceptr>(pointer));
  if (loan) RecordLoan(*loan, stream);
  return loan.has_value();
}

void RecordLoan(const Loan& loan, CUstream stream) {
  CallWithoutGil(
      [&] { loan.allocator->RecordStream(loan.chunk, GpuStream::FromHandle(*loan.gpu, stream)); });
}

}  // namespace gpustream
