// A device's chunks in PyTorch's hands.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "interop/routes.hpp"

namespace gpustream {

// The system's driver, whose handles PyTorch passes.
const Driver& TorchDriver();
// Null until the first allocation, so that being installed does not start the driver.
const Driver* TorchDriverIfLoaded() noexcept;

// `device` paying for memory on any stream of its GPU.
Route RouteTo(std::shared_ptr<VirtualDevice> device, CUstream handle);
// Null if nobody pays for PyTorch's memory on the stream, in this thread.
Route FindPayer(int gpu, CUstream stream);

// Whether what PyTorch allocates on the device, in this thread, may leave the card.
bool IsSwappableNow(const VirtualDevice& device);

enum class Purpose : std::uint8_t { kTensor, kSegment, kGraphSegment };

// A chunk that is counted in TorchUsage. Only a graph's segment may be on a capturing stream.
std::pair<CUdeviceptr, Loan> LendToTorch(const Route& route, std::size_t nbytes, Purpose purpose);
void TakeBackFromTorch(const Loan& loan) noexcept;

// Logs the refusal, and throws it as PyTorch's own error.
[[noreturn]] void RefuseTorch(const OutOfMemoryError& error);

void* AllocateTensor(const Route& route, std::size_t nbytes);
// These return false if the memory is not a tensor of ours.
bool FreeTensor(void* pointer) noexcept;
bool RecordTensor(void* pointer, CUstream stream);
void RecordLoan(const Loan& loan, CUstream stream);

}  // namespace gpustream
