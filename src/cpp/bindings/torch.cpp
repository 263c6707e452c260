// What interop/torch/ in Python needs of the hooks on PyTorch's allocator.
#include <pybind11/stl.h>

#include <bit>
#include <map>
#include <optional>

#include "bindings/objects.hpp"
#include "interop/earlier_tensors.hpp"
#include "interop/observer.hpp"
#include "interop/torch_hooks.hpp"
#include "interop/torch_pools.hpp"

namespace gpustream::bindings {
namespace {

using namespace py::literals;

py::dict ToDict(const Tally& tally) {
  return py::dict("current"_a = tally.current, "peak"_a = tally.peak, "allocated"_a = tally.total,
                  "freed"_a = tally.total - tally.current);
}

py::dict DeviceTorchUsage(const VirtualDevice& device, int gpu) {
  const Account account =
      TorchUsage::Get().With(TorchDriver(), gpu, [&](GpuUsage&) { return *device.account; });
  const MemoryStats stats = device.allocator->Stats();
  const std::size_t freed_bytes = account.bytes.total - account.bytes.current;
  const Tally bytes{stats.in_use_bytes, stats.peak_in_use_bytes, stats.in_use_bytes + freed_bytes};
  return py::dict(
      "bytes"_a = ToDict(bytes), "allocations"_a = ToDict(account.allocations),
      "refusals"_a = stats.refusals, "limit_bytes"_a = stats.limit_bytes,
      "idle_bytes"_a = stats.reserved_bytes - std::min(stats.reserved_bytes, stats.in_use_bytes));
}

py::dict ProcessTorchUsage(int gpu) {
  const auto on_gpu = Routes::Get().DevicesOn(TorchDriver(), gpu);
  std::map<const Allocator*, MemoryStats> devices;
  for (const auto& each : on_gpu) devices[each->allocator.get()] = each->allocator->Stats();
  std::size_t in_use_bytes = 0;
  std::uint64_t refusals = 0;
  for (const auto& [allocator, stats] : devices) {
    in_use_bytes += stats.in_use_bytes;
    refusals += stats.refusals;
  }
  std::size_t tensor_bytes = 0;
  const GpuUsage usage = TorchUsage::Get().With(TorchDriver(), gpu, [&](GpuUsage& now) {
    for (const auto& each : on_gpu) tensor_bytes += each->account->bytes.current;
    return now;
  });
  Tally bytes = usage.all.bytes;
  bytes.Add(in_use_bytes - std::min(in_use_bytes, tensor_bytes));  // buffers and CuPy's arrays
  return py::dict("bytes"_a = ToDict(bytes), "allocations"_a = ToDict(usage.all.allocations),
                  "refusals"_a = refusals, "uncapped_bytes"_a = ToDict(usage.uncapped.bytes),
                  "uncapped_allocations"_a = ToDict(usage.uncapped.allocations),
                  "segment_bytes"_a = ToDict(usage.segment_bytes));
}

py::object BlockTorchUsage(int gpu) {
  const Route* block = OpenBlock::InThisThread(TorchDriver(), gpu);
  return block != nullptr ? py::object(DeviceTorchUsage(*block->device, gpu)) : py::none();
}

std::size_t CountSwappableByOthers(int gpu) {
  const Route* block = OpenBlock::InThisThread(TorchDriver(), gpu);
  return block != nullptr ? block->device->allocator->CountOthersSwappableBytes() : 0;
}

void ResetTorchUsage(int gpu, bool peaks) {
  const auto reset = [&](Tally& tally) { (peaks ? tally.peak : tally.total) = tally.current; };
  const BrieflyWithoutGil released;
  const Route* block = OpenBlock::InThisThread(TorchDriver(), gpu);
  if (block != nullptr && peaks) block->device->allocator->ResetPeaks();
  TorchUsage::Get().With(TorchDriver(), gpu, [&](GpuUsage& usage) {
    const std::vector<Account*> accounts = block != nullptr
                                               ? std::vector{block->device->account.get()}
                                               : std::vector{&usage.all, &usage.uncapped};
    for (Account* account : accounts) {
      reset(account->bytes);
      reset(account->allocations);
    }
    if (block == nullptr) reset(usage.segment_bytes);
  });
}

// The device of this thread's block on the GPU, or else all of the GPU's.
void TrimForTorch(int gpu) {
  const WithoutGil released;
  if (const Route* block = OpenBlock::InThisThread(TorchDriver(), gpu)) {
    block->device->allocator->Trim();
    return;
  }
  for (const auto& each : Routes::Get().DevicesOn(TorchDriver(), gpu)) each->allocator->Trim();
}

py::list ListTorchTensors() {
  py::list tensors;
  for (const auto& [address, loan] : Loans::Get().ListTensors()) {
    const auto stream =
        loan.stream == CU_STREAM_LEGACY ? 0 : std::bit_cast<std::size_t>(loan.stream);
    tensors.append(
        py::make_tuple(loan.gpu->ordinal(), address, loan.charge.nbytes, loan.nbytes, stream));
  }
  return tensors;
}

bool IsCappedMemory(CUdeviceptr address) {
  return Loans::Get().FindArray(TorchDriver(), address) ||
         TorchPools::Get().IsInSegment(std::bit_cast<void*>(address));
}

bool IsHookedTensor(CUdeviceptr address) {
  return TorchUsage::Get().FindTensor(std::bit_cast<void*>(address)).deleter != nullptr;
}

void CallWithoutOwnGil(void (*call)(void*), void* argument) {
  std::optional<BrieflyWithoutGil> released;
  if (!IsExiting()) {
    const PyThreadState* own = PyGILState_GetThisThreadState();
    if (own != nullptr && own == py::detail::get_thread_state_unchecked()) released.emplace();
  }
  call(argument);
}

}  // namespace

void BindTorch(py::module_& module) {
  using Released = py::call_guard<BrieflyWithoutGil>;
  gil_releaser = CallWithoutOwnGil;
  BindEscapes(module);
  py::module_::import("atexit").attr("register")(py::cpp_function([] { torch::NoteExit(); }));
  module.def("inspect_torch", torch::Inspect, "release"_a);
  module.def("hook_torch", HookTorch);
  module.def("torch_set_earlier_tensors", SetEarlierTensors, "tensors"_a);
  module.def("torch_is_hooked_tensor", IsHookedTensor, "address"_a);
  module.def("torch_block_usage", BlockTorchUsage, "gpu"_a);
  module.def("torch_swappable_by_others", CountSwappableByOthers, "gpu"_a, Released());
  module.def("torch_process_usage", ProcessTorchUsage, "gpu"_a);
  module.def("torch_reset_usage", ResetTorchUsage, "gpu"_a, "peaks"_a);
  module.def("torch_trim", TrimForTorch, "gpu"_a);
  module.def("torch_list_tensors", ListTorchTensors);
  module.def("torch_is_capped", IsCappedMemory, "address"_a);
  module.def(
      "torch_set_limit",
      [](int gpu, std::size_t nbytes) { TorchUsage::Get().SetLimit(TorchDriver(), gpu, nbytes); },
      "gpu"_a, "nbytes"_a);
  module.def(
      "torch_is_foreign_pool",
      [](const TorchPools::Key& key) { return TorchPools::Get().IsForeign(key); }, "key"_a,
      Released());
  module.def("torch_pool_begun_last", TorchPools::BegunLast);
  module.def(
      "torch_abandon_pool", [](const TorchPools::Key& key) { TorchPools::Get().Abandon(key); },
      "key"_a, Released());
  module.def(
      "torch_note_replay",
      [](const torch::PoolId& pool) {
        // Most replays are on the stream of the last, and getting the GIL back can take long.
        if (!TorchPools::Get().IsNewReplay(pool)) return;
        const BrieflyWithoutGil released;
        TorchPools::Get().NoteReplay(pool);
      },
      "pool"_a);
}

}  // namespace gpustream::bindings
