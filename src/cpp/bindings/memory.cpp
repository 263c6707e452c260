#include <pybind11/eval.h>
#include <pybind11/stl.h>

#include "bindings/objects.hpp"
#include "interop/observer.hpp"
#include "stream/registry.hpp"

namespace gpustream::bindings {
namespace {

using namespace py::literals;

std::size_t ToSize(py::handle nbytes) {
  const Py_ssize_t size = ToInteger(nbytes);
  if (size >= 0 && size < PY_SSIZE_T_MAX) [[likely]] {
    return size;
  }
  if (size < 0) throw ConfigError("a size cannot be negative");
  throw OutOfMemoryError("a size of 2**63 - 1 bytes or more cannot be allocated");
}

// A free that was put off may have been taken up by another thread just now.
void FinishFreesInFlight() {
  if (IsDeferredRunningElsewhere()) {
    const WithoutGil released;
    // Not for good: a task runs Python code, which may need a lock that this thread holds.
    const Deadline enough = std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
    WaitUntil([&] {
      return !IsDeferredRunningElsewhere() || std::chrono::steady_clock::now() >= enough;
    });
  }
  // Without a GIL an object goes back to the thread that made it, which destroys it when it next
  // runs Python code.
  if constexpr (!kHasGil) py::eval("None", py::dict());
}

[[gnu::noinline]] Allocation AllocateSlowly(Allocator& allocator, std::size_t size,
                                            const std::shared_ptr<GpuStream>& stream, Terms terms) {
  const auto allocate = [&] {
    const WithoutGil released;
    return allocator.Allocate(size, stream, terms);
  };
  RunDeferred();  // which may free chunks
  const std::size_t in_use_bytes = allocator.Stats().in_use_bytes;
  std::exception_ptr refusal;
  try {
    return allocate();
  } catch (const OutOfMemoryError&) {
    refusal = std::current_exception();
  }
  FinishFreesInFlight();
  if (allocator.Stats().in_use_bytes >= in_use_bytes) std::rethrow_exception(refusal);
  return allocate();
}

py::object AllocateOn(py::handle self, std::size_t size, const std::shared_ptr<GpuStream>& stream) {
  Allocator& allocator = *MemoryBox::Of(self).allocator;
  const Terms terms = TermsFor(allocator);
  Allocation allocation = allocator.TryAllocate(size, stream, terms);
  if (allocation.chunk == nullptr) [[unlikely]] {
    allocation = AllocateSlowly(allocator, size, stream, terms);
  }
  NoteAllocation(allocator, allocation.address);
  try {
    return BufferBox::Make(py::reinterpret_borrow<py::object>(self), allocation, size);
  } catch (const std::exception&) {
    const BrieflyWithoutGil released;
    allocator.Free(allocation.chunk);
    throw;
  }
}

py::object Allocate(py::handle self, py::handle nbytes, py::handle stream) {
  const Memory& memory = MemoryBox::Of(self);
  const std::size_t size = ToSize(nbytes);
  if (stream.is_none()) return AllocateOn(self, size, memory.stream);
  return AllocateOn(self, size, memory.StreamFor(stream));
}

py::object AllocateHost(py::handle self, py::handle nbytes) {
  const std::size_t size = ToSize(nbytes);
  std::shared_ptr<HostChunk> chunk;
  {
    const WithoutGil released;
    chunk = MemoryBox::Of(self).host_pool->Allocate(size);
  }
  return MakeHostBuffer(MemoryBox::Of(self), std::move(chunk), size);
}

py::dict ToDict(const MemoryStats& stats) {
  return py::dict("limit_bytes"_a = stats.limit_bytes, "in_use_bytes"_a = stats.in_use_bytes,
                  "reserved_bytes"_a = stats.reserved_bytes,
                  "peak_in_use_bytes"_a = stats.peak_in_use_bytes,
                  "peak_reserved_bytes"_a = stats.peak_reserved_bytes,
                  "allocations"_a = stats.allocations, "remaps"_a = stats.remaps,
                  "swapped_bytes"_a = stats.swapped_bytes, "swap_outs"_a = stats.swap_outs);
}

py::dict PeekStats(py::handle self) {
  const MemoryStats stats = MemoryBox::Of(self).allocator->Stats();
  py::dict figures = ToDict(stats);
  figures["refusals"] = stats.refusals;
  figures["surplus_bytes"] = stats.surplus_bytes;
  return figures;
}

py::dict Stats(py::handle self) {
  RunDeferred();
  const Allocator& allocator = *MemoryBox::Of(self).allocator;
  if (allocator.HasUnfinishedFrees()) {
    const BrieflyWithoutGil released;
    allocator.FinishFrees();
  }
  return ToDict(allocator.Stats());
}

void ResetPeaks(py::handle self) {
  RunDeferred();
  const BrieflyWithoutGil released;
  MemoryBox::Of(self).allocator->ResetPeaks();
}

py::list LiveAllocations(py::handle self) {
  RunDeferred();
  std::vector<LiveAllocation> live;
  {
    const BrieflyWithoutGil released;
    live = MemoryBox::Of(self).allocator->LiveAllocations();
  }
  py::list listed;
  for (const LiveAllocation& each : live) {
    const auto stream = reinterpret_cast<std::uintptr_t>(each.stream);
    listed.append(py::make_tuple(each.address, each.nbytes, stream));
  }
  return listed;
}

py::int_ Trim(py::handle self) {
  RunDeferred();
  const Memory& memory = MemoryBox::Of(self);
  std::size_t released_bytes = 0;
  {
    const WithoutGil released;
    memory.host_pool->Trim();
    memory.allocator->TrimSwapSpace();
    released_bytes = memory.allocator->Trim();
  }
  return released_bytes;
}

void CloseMemory(py::handle self) {
  RunDeferred();
  const Memory& memory = MemoryBox::Of(self);
  *memory.closed = true;
  const WithoutGil released;
  RunRelease(GpuKey::Of(memory.gpu()), [allocator = memory.allocator, pool = memory.host_pool] {
    allocator->Close();
    allocator->TrimSwapSpace();
    pool->Close();
  });
}

py::int_ Granularity(py::handle self) { return MemoryBox::Of(self).allocator->granularity_bytes(); }

py::bool_ UsesVirtualMemory(py::handle self) {
  return MemoryBox::Of(self).allocator->backing() == Backing::kVirtualMemory;
}

py::object OpenMemory(py::handle stream_object, const std::string& name, std::size_t limit_bytes,
                      bool grow, const std::string& backing, const std::string& label,
                      py::handle swapper, int rank) {
  std::shared_ptr<GpuStream> stream = ToOwnStream(stream_object);
  AllocatorOptions options{.name = name, .limit_bytes = limit_bytes, .grow = grow, .label = label};
  if (!swapper.is_none()) options.swapper = ToSwapper(swapper);
  options.rank = rank;
  options.streams = StreamRegistry::Get().SetOf(*stream);
  if (backing == "vmm") options.backing = Backing::kVirtualMemory;
  if (backing == "regions") options.backing = Backing::kRegions;
  std::shared_ptr<Allocator> allocator;
  {
    const WithoutGil released;
    allocator = std::make_shared<Allocator>(stream->context(), options);
  }
  auto host_pool = std::make_shared<HostPool>(stream->context()->primary().shared_from_this());
  return MemoryBox::Make(std::move(allocator), std::move(host_pool), std::move(stream));
}

void SetLimits(const std::vector<std::pair<py::object, std::size_t>>& limits) {
  RunDeferred();
  std::vector<Allocator::NewLimit> new_limits;
  new_limits.reserve(limits.size());
  for (const auto& [memory, limit_bytes] : limits) {
    new_limits.push_back({ToMemory(memory).allocator.get(), limit_bytes});
  }
  const WithoutGil released;
  Allocator::SetLimits(new_limits);
}

}  // namespace

Memory::~Memory() {
  *closed = true;
  DropAfterWork(GpuKey::Of(gpu()), std::move(allocator));
  DropAfterWork(GpuKey::Of(gpu()), std::move(host_pool));
  Drop(stream);
}

std::shared_ptr<GpuStream> Memory::StreamFor(py::handle stream_or_none) const {
  return stream_or_none.is_none() ? stream : ToStream(stream_or_none, *stream->context());
}

void BindMemory(py::module_& module) {
  AddType<Memory>(
      module,
      {.name = "gpustream._core.Memory",
       .doc = "A virtual device's capped memory and its pinned host memory.",
       .methods = {Method<Allocate>("allocate($self, nbytes, stream=None)\n--\n\n"
                                    "Device memory under the cap, ready for work on `stream`."),
                   Method<AllocateHost>("allocate_host($self, nbytes)\n--\n\n"),
                   Method<Stats>("stats($self)\n--\n\n"),
                   Method<PeekStats>("peek_stats($self)\n--\n\n"
                                     "With `refusals` and `surplus_bytes`, and without first "
                                     "running frees that were put off. It never waits."),
                   Method<ResetPeaks>("reset_peaks($self)\n--\n\n"),
                   Method<LiveAllocations>("live_allocations($self)\n--\n\n"),
                   Method<Trim>("trim($self)\n--\n\n"),
                   Method<CloseMemory>("close($self)\n--\n\n")},
       .properties = {Property<Granularity>("granularity_bytes", nullptr),
                      Property<UsesVirtualMemory>("uses_virtual_memory", nullptr)}});
  module.def("open_memory", OpenMemory, "stream"_a, "name"_a, "limit_bytes"_a, "grow"_a,
             "backing"_a, "label"_a = "", "swapper"_a = py::none(), "rank"_a = 0);
  module.def("set_limits", SetLimits, "limits"_a);
}

}  // namespace gpustream::bindings
