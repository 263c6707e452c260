// Telling Python of each allocation on a traced device.
#include <map>
#include <mutex>

#include "bindings/objects.hpp"
#include "interop/observer.hpp"

namespace gpustream::bindings {
namespace {

struct Tracers {
  static Tracers& Get() {
    static Tracers& tracers = *new Tracers;
    return tracers;
  }

  std::shared_ptr<void> Of(const Allocator& allocator) {
    const std::lock_guard lock(mutex);
    const auto found = callbacks.find(&allocator);
    return found == callbacks.end() ? nullptr : found->second;
  }

  std::mutex mutex;
  std::map<const Allocator*, std::shared_ptr<void>> callbacks;
};

void CallTracer(const Allocator& allocator, CUdeviceptr address) noexcept {
  if (address == 0 || InForkedChild() || IsExiting()) return;
  const std::shared_ptr<void> callback = Tracers::Get().Of(allocator);
  if (!callback) return;
  try {
    const py::gil_scoped_acquire gil;
    const py::error_scope error_in_flight;
    try {
      py::handle(static_cast<PyObject*>(callback.get()))(address);
    } catch (const py::error_already_set& error) {
      RaiseSoon(error);
    }
  } catch (const abi::__forced_unwind&) {
    ParkThread();
  } catch (const std::exception& failure) {
    ReportCleanupFailure(failure);
  }
}

void SetTracer(py::handle memory, py::handle callback) {
  if (InForkedChild()) return;
  const Allocator* allocator = ToMemory(memory).allocator.get();
  std::shared_ptr<void> kept = callback.is_none() ? nullptr : KeepAlive(callback);
  {
    Tracers& tracers = Tracers::Get();
    const std::lock_guard lock(tracers.mutex);
    tracers.callbacks.erase(allocator);
    if (kept) tracers.callbacks.emplace(allocator, std::move(kept));
    allocation_observer = tracers.callbacks.empty() ? nullptr : CallTracer;
  }
  RunDeferred();
}

}  // namespace

void BindTracing(py::module_& module) {
  module.def("set_tracer", SetTracer, py::arg("memory"), py::arg("callback"));
}

}  // namespace gpustream::bindings
