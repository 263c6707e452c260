#include "bindings/objects.hpp"
#include "interop/routes.hpp"
#include "interop/torch_pools.hpp"

namespace gpustream::bindings {
namespace {

using namespace py::literals;

// A virtual device's memory, as libraries' allocator hooks see it. It never changes.
struct Lender {
  py::object memory;
  py::object allocate;
  // It shares ownership of `memory`, by which a later Runtime finds what PyTorch still holds.
  std::shared_ptr<VirtualDevice> device;

  ~Lender() {
    if (Py_IsInitialized() == 0) return;
    {
      const BrieflyWithoutGil released;
      CleanUp([&] { TorchPools::Get().Retire(device->NotedStreams()); });
      device.reset();
    }
    RunDeferred();
  }
};

using LenderBox = Box<Lender>;

// Memory for a graph that is being captured, by a library that has no pools for that.
struct GraphAllocation {
  std::shared_ptr<Allocator> allocator;
  Context* gpu;
  Allocation allocation;

  ~GraphAllocation() {
    if (Py_IsInitialized() == 0) return;  // a free records on streams that may be gone by now
    {
      const BrieflyWithoutGil released;
      Loans::Get().Take(gpu->driver(), allocation.address);
      allocator->Free(allocation.chunk);
      allocator.reset();
    }
    RunDeferred();
  }
};

using GraphAllocationBox = Box<GraphAllocation>;

const std::shared_ptr<VirtualDevice>& DeviceOf(py::handle lender) {
  return LenderBox::Of(lender).device;
}

py::object OpenLender(const py::object& memory, const py::object& streams) {
  const Memory& opened = ToMemory(memory);
  auto device = std::make_shared<VirtualDevice>(
      std::shared_ptr<Allocator>(KeepAlive(memory), opened.allocator.get()), opened.stream);
  Routes::Get().Add(ToStreamSet(streams), device);
  // Each Runtime may warn once.
  TorchUsage::Get().With(device->gpu().driver(), device->gpu().ordinal(), [](GpuUsage& usage) {
    for (Escaped& each : usage.escaped) each.warned = false;
  });
  return LenderBox::Make(memory, memory.attr("allocate"), std::move(device));
}

py::bool_ Owns(py::handle self, py::handle stream) {
  return Routes::Get().PayerOf(*ToOwnStream(stream)) == DeviceOf(self);
}

py::object IsOwnedBy(py::handle self, py::handle stream_object) {
  const std::shared_ptr<GpuStream> stream = ToStream(stream_object, DeviceOf(self)->gpu());
  if (stream->is_borrowed()) return py::none();
  return py::bool_(Routes::Get().PayerOf(*stream) == DeviceOf(self));
}

py::bool_ IsCapturing(py::handle self, py::handle stream) {
  return ToStream(stream, DeviceOf(self)->gpu())->IsCapturing();
}

py::object Lend(py::handle self, py::handle nbytes, py::handle stream, py::handle find_current) {
  const Lender& lender = LenderBox::Of(self);
  const std::shared_ptr<GpuStream> stream_of_array = ToStream(stream, lender.device->gpu());
  if (stream_of_array->IsCapturing()) return py::none();
  py::object buffer = lender.allocate(nbytes, stream);
  BufferPin(buffer).Lend();
  if (!find_current.is_none()) {
    Buffer& array = BufferBox::Of(buffer);
    array.find_current_stream = py::reinterpret_borrow<py::object>(find_current);
    array.array_stream = stream_of_array->handle();
  }
  return buffer;
}

py::object LendToGraph(py::handle self, py::handle size) {
  VirtualDevice& device = *DeviceOf(self);
  const auto nbytes = size.cast<std::size_t>();
  Allocation allocation;
  {
    const WithoutGil released;
    allocation =
        device.allocator->AllocateForGraph(nbytes, device.stream, TermsFor(*device.allocator));
  }
  py::object held = GraphAllocationBox::Make(device.allocator, &device.gpu(), allocation);
  if (nbytes > 0) {
    Loans::Get().Add(allocation.address,
                     {device.allocator, allocation.chunk, nbytes, &device.gpu()});
  }
  return held;
}

py::int_ GraphAllocationAddress(py::handle self) {
  return GraphAllocationBox::Of(self).allocation.address;
}

void RecordGraphAllocation(py::handle self, py::handle stream_object) {
  const GraphAllocation& held = GraphAllocationBox::Of(self);
  const std::shared_ptr<GpuStream> stream = ToStream(stream_object, *held.gpu);
  const BrieflyWithoutGil released;
  held.allocator->RecordStream(held.allocation.chunk, stream);
}

void PrepareForCapture(py::handle self) {
  const BrieflyWithoutGil released;
  DeviceOf(self)->allocator->PrepareForCapture(DeviceOf(self)->stream);
}

py::bool_ RecordUse(py::handle self, py::handle address, py::handle stream_object) {
  Context& gpu = DeviceOf(self)->gpu();
  const std::shared_ptr<GpuStream> stream = ToStream(stream_object, gpu);
  const auto at = address.cast<CUdeviceptr>();
  std::optional<Loan> loan = Loans::Get().FindArray(gpu.driver(), at);
  const bool is_array = loan.has_value();
  if (!is_array && TorchDriverIfLoaded() == &gpu.driver()) {
    loan = TorchPools::Get().FindLoan(std::bit_cast<void*>(at));  // of a pool's segment
  }
  if (is_array || (loan && loan->chunk->swappable)) {
    const WithoutGil released;
    loan->allocator->RecordStream(loan->chunk, stream);
    WakeForProgram(*loan->allocator, loan->chunk);
  }
  return is_array;
}

void KeepOnCard(py::handle self, py::handle address) {
  const auto loan =
      Loans::Get().FindArray(DeviceOf(self)->gpu().driver(), address.cast<CUdeviceptr>());
  if (!loan || !loan->chunk->swappable) return;
  const WithoutGil released;
  loan->allocator->Keep(loan->chunk);
}

py::int_ SumLoans(py::handle self, py::handle begin, py::handle end) {
  return Loans::Get().SumBytes(*DeviceOf(self)->allocator, begin.cast<std::uint64_t>(),
                               end.cast<std::uint64_t>());
}

Hold HoldForBlock(Allocator& allocator, GivesWay gives_way) {
  if (std::optional<Hold> hold = allocator.TryHold(gives_way)) return std::move(*hold);
  const WithoutGil released;
  return allocator.Wake(gives_way);
}

py::object OpenBlockOf(py::handle self, py::handle stream, py::handle binds_torch,
                       py::handle is_default, py::handle is_swappable, py::handle gives_way) {
  const OpenBlock::Options options{.binds_thread = !binds_torch.is_none(),
                                   .binds_torch = binds_torch.cast<bool>(),
                                   .is_default = is_default.cast<bool>(),
                                   .is_swappable = is_swappable.cast<bool>()};
  Route route{DeviceOf(self), ToOwnStream(stream)};
  Allocator& allocator = *route.device->allocator;
  if (options.is_swappable && !allocator.swaps()) {
    const BrieflyWithoutGil released;
    allocator.EnableSwapping();
  }
  Hold hold = options.binds_thread
                  ? HoldForBlock(allocator, static_cast<GivesWay>(gives_way.cast<int>()))
                  : Hold();
  return MakeBlockHandle(std::make_unique<OpenBlock>(std::move(route), options, std::move(hold)));
}

py::bool_ IsAway(py::handle self) { return DeviceOf(self)->allocator->IsAway(); }

py::bool_ IsMostUrgent(py::handle self) {
  const VirtualDevice& device = *DeviceOf(self);
  const int priority = device.stream->priority();
  const auto all = Routes::Get().DevicesOn(device.gpu().driver(), device.gpu().ordinal());
  return std::ranges::all_of(all, [&](const auto& other) {
    return other.get() == &device || other->stream->priority() > priority;
  });
}

}  // namespace

void BindInterop(py::module_& module) {
  BindPin(module);
  BindBlocks(module);
  BindTorch(module);
  AddType<GraphAllocation>(
      module, {.name = "gpustream._core.GraphAllocation",
               .doc = "Memory for a graph, which goes back when this is collected.",
               .methods = {Method<RecordGraphAllocation>("record_stream($self, stream)\n--\n\n")},
               .properties = {Property<GraphAllocationAddress>("ptr", "Its address.")}});
  AddType<Lender>(
      module,
      {.name = "gpustream._core.Lender",
       .doc = "A virtual device's memory, as libraries' allocator hooks see it.",
       .methods = {
           Method<Owns>("owns($self, stream)\n--\n\n"),
           Method<IsOwnedBy>("made($self, stream)\n--\n\n"
                             "Whether this device made any library's stream. None if no device "
                             "did."),
           Method<IsCapturing>("is_capturing($self, stream)\n--\n\n"),
           Method<Lend>("lend($self, nbytes, stream, find_current_stream=None)\n--\n\n"
                        "A Buffer for a library's array, or None if the stream is capturing. "
                        "Its free follows `find_current_stream(gpu)`, which gives CuPy's."),
           Method<PrepareForCapture>("prepare_for_capture($self)\n--\n\n"),
           Method<LendToGraph>("lend_to_graph($self, nbytes)\n--\n\n"),
           Method<RecordUse>("record_use($self, address, stream)\n--\n\n"
                             "False unless `address` is in an array that any device lent."),
           Method<KeepOnCard>("keep_on_card($self, address)\n--\n\n"
                              "The array at `address` is not swapped out any more."),
           Method<SumLoans>("sum_loans($self, begin, end)\n--\n\n"
                            "The bytes of live arrays made between two values of count_loans()."),
           Method<OpenBlockOf>(
               "open_block($self, stream, binds_torch, is_default, is_swappable, gives_way)\n--\n\n"
               "It wakes the device and binds this thread, unless `binds_torch` is None."),
           Method<IsAway>("is_away($self)\n--\n\nWhether a block would have to wait for a wake."),
           Method<IsMostUrgent>(
               "is_most_urgent($self)\n--\n\n"
               "Whether its priority is above that of every other device of its GPU.")}});
  module.def("open_lender", OpenLender, "memory"_a, "streams"_a);
  module.def("count_loans", [] { return Loans::Get().count(); });
}

}  // namespace gpustream::bindings
