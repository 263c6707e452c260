// Moving a device's swappable memory off the card and back.
#include <pybind11/stl.h>

#include "bindings/objects.hpp"
#include "memory/swap/swapper.hpp"

namespace gpustream::bindings {
namespace {

struct SwapperHandle {
  GpuKey gpu;
  std::shared_ptr<Swapper> swapper;

  ~SwapperHandle() { DropAfterWork(gpu, std::move(swapper)); }  // unpinning waits for kernels
};

// It keeps its Memory, so that dropping it never destroys a heap under the GIL.
struct HoldHandle {
  py::object memory;
  Hold hold;
};

// One for each GPU. They share one swap space.
py::list OpenSwappers(const std::vector<std::shared_ptr<Context>>& gpus, std::size_t space_bytes,
                      py::handle wait_s) {
  const std::chrono::nanoseconds patience = ToDuration(wait_s, "swap_wait_s");
  py::list swappers;
  if (gpus.empty()) return swappers;
  const auto space = std::make_shared<SwapSpace>(gpus.front(), space_bytes);
  for (const auto& gpu : gpus) {
    swappers.append(Box<SwapperHandle>::Make(GpuKey::Of(*gpu),
                                             std::make_shared<Swapper>(gpu, space, patience)));
  }
  return swappers;
}

void SleepMemory(const py::object& memory) {
  RunDeferred();  // what was freed need not be copied
  Allocator& allocator = *ToMemory(memory).allocator;
  const WithoutGil released;
  allocator.Sleep();
}

void WakeMemory(const py::object& memory) {
  RunDeferred();
  Allocator& allocator = *ToMemory(memory).allocator;
  const WithoutGil released;
  allocator.Wake();
}

void WakeForCoroutine(const py::object& memory, const std::vector<py::object>& enclosing) {
  Allocator& allocator = *ToMemory(memory).allocator;
  std::vector<const Allocator*> allocators;
  allocators.reserve(enclosing.size());
  for (const py::object& each : enclosing) allocators.push_back(ToMemory(each).allocator.get());
  const WithoutGil released;
  allocator.WakeForCoroutine(allocators);
}

py::object TryHoldSoftly(const py::object& memory, py::handle waited_s) {
  RefuseInForkedChild();
  auto hold = ToMemory(memory).allocator->TryHoldSoftly(ToDuration(waited_s, "waited_s"));
  return hold ? Box<HoldHandle>::Make(memory, std::move(*hold)) : py::none();
}

}  // namespace

std::shared_ptr<Swapper> ToSwapper(py::handle swapper) {
  if (!Box<SwapperHandle>::Holds(swapper)) ThrowWrongType("a Swapper", swapper);
  return Box<SwapperHandle>::Of(swapper).swapper;
}

void WakeForProgram(Allocator& allocator, const Chunk* chunk) {
  if (chunk->swappable) OpenBlock::WakeUntilEnd(allocator);
}

void BindSwapping(py::module_& module) {
  using namespace py::literals;
  AddType<SwapperHandle>(module, {.name = "gpustream._core.Swapper",
                                  .doc = "Decides whose memory leaves a GPU.",
                                  .methods = {}});
  AddType<HoldHandle>(module, {.name = "gpustream._core.Hold",
                               .doc = "Keeps a device's swappable memory on the card.",
                               .methods = {}});
  module.def("open_swappers", OpenSwappers, "gpus"_a, "space_bytes"_a, "wait_s"_a);
  module.def("sleep", SleepMemory, "memory"_a);
  module.def("wake", WakeMemory, "memory"_a);
  module.def("wake_for_coroutine", WakeForCoroutine, "memory"_a, "enclosing"_a);
  module.def("try_hold_softly", TryHoldSoftly, "memory"_a, "waited_s"_a);
}

}  // namespace gpustream::bindings
