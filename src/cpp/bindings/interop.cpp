#include "bindings/objects.hpp"
#include "interop/loans.hpp"
#include "interop/routes.hpp"
#include "interop/torch_callbacks.hpp"

namespace gpustream::bindings {
namespace {

using namespace py::literals;

// A virtual device's memory, as libraries' allocator hooks see it.
struct Lender {
  py::object memory;
  py::object allocate;
  // It shares ownership of `memory`, by which a later Runtime finds what PyTorch still holds.
  std::shared_ptr<Allocator> allocator;

  ~Lender() {
    allocator.reset();
    RunDeferred();
  }
  Context& gpu() const noexcept { return MemoryBox::Of(memory).gpu(); }
};

using LenderBox = Box<Lender>;

py::object OpenLender(const py::object& memory, const py::object& streams) {
  Allocator* kept = ToMemory(memory).allocator.get();
  std::shared_ptr<Allocator> allocator(KeepAlive(memory), kept);
  Routes::Get().Add(ToStreamSet(streams), allocator);
  return LenderBox::Make(memory, memory.attr("allocate"), std::move(allocator));
}

py::bool_ Owns(py::handle self, py::handle stream) {
  return Routes::Get().PayerOf(*ToOwnStream(stream)) == LenderBox::Of(self).allocator;
}

py::object Lend(py::handle self, py::handle nbytes, py::handle stream) {
  const Lender& lender = LenderBox::Of(self);
  RefuseCapture(*ToStream(stream, lender.gpu()));
  py::object buffer = lender.allocate(nbytes, stream);
  BufferPin(buffer).Lend();
  return buffer;
}

py::bool_ RecordUse(py::handle self, py::handle address, py::handle stream_object) {
  Context& gpu = LenderBox::Of(self).gpu();
  const std::shared_ptr<GpuStream> stream = ToStream(stream_object, gpu);
  const auto loan = Loans::Get().FindArray(gpu.driver(), address.cast<CUdeviceptr>());
  if (loan) {
    const BrieflyWithoutGil released;  // another thread may be moving pages
    loan->allocator->RecordStream(loan->block, stream);
  }
  return loan.has_value();
}

void Join(py::handle outer_object, py::handle inner_object) {
  const std::shared_ptr<GpuStream> inner = ToOwnStream(inner_object);
  const std::shared_ptr<GpuStream> outer = ToStream(outer_object, *inner->context());
  const WithoutGil released;
  outer->Wait(*inner);
}

py::dict UncappedStats(int gpu) {
  const MemoryStats stats = Routes::Get().UncappedStats(TorchDriver(), gpu);
  return py::dict("in_use_bytes"_a = stats.in_use_bytes, "reserved_bytes"_a = stats.reserved_bytes,
                  "peak_in_use_bytes"_a = stats.peak_in_use_bytes,
                  "peak_reserved_bytes"_a = stats.peak_reserved_bytes,
                  "allocations"_a = stats.allocations);
}

}  // namespace

void BindInterop(py::module_& module) {
  BindPin(module);
  AddType<Lender>(
      module,
      {.name = "gpustream._core.Lender",
       .doc = "A virtual device's memory, as libraries' allocator hooks see it.",
       .methods = {Method<Owns>("owns($self, stream)\n--\n\n"),
                   Method<Lend>("lend($self, nbytes, stream)\n--\n\n"
                                "A Buffer for a library's array."),
                   Method<RecordUse>("record_use($self, address, stream)\n--\n\n"
                                     "False unless `address` is in an array that any device "
                                     "lent.")}});
  module.def("open_lender", OpenLender, "memory"_a, "streams"_a);
  module.def("join_streams", Join, "outer"_a, "inner"_a);
  module.def("set_torch_driver", SetTorchDriver, "driver"_a);
  module.def("torch_uncapped_stats", UncappedStats, "gpu"_a);
}

}  // namespace gpustream::bindings
