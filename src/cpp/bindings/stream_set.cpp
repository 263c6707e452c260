#include <climits>

#include "bindings/objects.hpp"
#include "stream/profiler.hpp"
#include "stream/registry.hpp"

namespace gpustream::bindings {
namespace {

Borrowed<StreamSet> BorrowSet(py::handle streams) {
  if (!StreamSetBox::Holds(streams)) ThrowWrongType("a StreamSet", streams);
  return {StreamSetBox::Of(streams), "the Runtime is closed"};
}

void WarnOfSharedQueues(const Context& context, std::size_t queues) {
  if (!StreamRegistry::Get().HasMoreOnGpuThan(context, queues)) return;
  const int result = PyErr_WarnFormat(
      PyExc_RuntimeWarning, 1,
      "GPU %d has more gpustream streams than its %zu hardware queues, so some share a queue and "
      "can wait for each other whatever their priorities. Use fewer, or set "
      "CUDA_DEVICE_MAX_CONNECTIONS (up to 32) before the first use of a GPU.",
      context.ordinal(), queues);
  if (result != 0) throw py::error_already_set();
}

int ToPriority(py::handle priority) {
  const Py_ssize_t level = ToInteger(priority);
  if (level >= INT_MIN && level <= INT_MAX) return static_cast<int>(level);
  throw ConfigError("priority " + std::string(py::str(priority)) + " is out of range on any GPU");
}

py::object CreateStream(py::handle self, py::handle priority) {
  const int level = priority.is_none() ? StreamSetBox::Of(self).priority : ToPriority(priority);
  const Borrowed set = BorrowSet(self);
  py::object stream = StreamBox::Make([&] {
    const BrieflyWithoutGil released;
    return set->Create(level);
  }());
  WarnOfSharedQueues(*set->context(), StreamSetBox::Of(self).hardware_queues);
  return stream;
}

py::object CreateEvent(py::handle self, py::handle timing) {
  const bool timed = py::bool_(py::reinterpret_borrow<py::object>(timing));
  const Borrowed set = BorrowSet(self);
  return EventBox::Make([&] {
    const BrieflyWithoutGil released;
    return std::make_shared<GpuEvent>(set->context(), timed);
  }());
}

py::bool_ SetIsIdle(py::handle self) { return BorrowSet(self)->IsIdle(); }

void SynchronizeSet(py::handle self, py::handle timeout) {
  const Deadline deadline = ToDeadline(timeout);
  const Borrowed set = BorrowSet(self);
  if (set->IsIdle()) return;  // and keeps the GIL, as an idle stream does
  const WithoutGil released;
  set->Synchronize(deadline);
}

void LeaveWorkRunning(py::handle self) {
  const Borrowed set = BorrowSet(self);
  const BrieflyWithoutGil released;
  std::vector<std::shared_ptr<GpuEvent>> ends = set->RecordEnds();
  if (ends.empty()) return;
  LeaveRunning(GpuKey::Of(*set->context()), [ends = std::move(ends)] {
    for (const auto& end : ends) end->Synchronize();
  });
}

void CloseSet(py::handle self) { StreamSetBox::Of(self).Close(); }

py::object OpenStreams(std::shared_ptr<Context> context, int priority, std::size_t hardware_queues,
                       std::string name) {
  return StreamSetBox::Make(std::make_shared<StreamSet>(std::move(context), std::move(name)),
                            priority, hardware_queues);
}

void NameStream(py::handle stream, const std::string& name) {
  NameForProfilers(ToOwnStream(stream)->handle(), name);
}

}  // namespace

std::shared_ptr<StreamSet> ToStreamSet(py::handle streams) { return BorrowSet(streams).Share(); }

void BindStreamSet(py::module_& module) {
  AddType<DeviceStreams>(
      module,
      {.name = "gpustream._core.StreamSet",
       .doc = "A virtual device's streams.",
       .methods = {
           Method<CreateStream>("create_stream($self, priority=None)\n--\n\n"
                                "A new stream, at the device's priority unless another is given."),
           Method<CreateEvent>("create_event($self, timing=False)\n--\n\n"
                               "A new event; `timing` allows elapsed_ms()."),
           Method<SetIsIdle>("is_idle($self)\n--\n\n"),
           Method<SynchronizeSet>("synchronize($self, timeout=None)\n--\n\n"),
           Method<LeaveWorkRunning>("leave_work_running($self)\n--\n\n"
                                    "Until the work that is queued now has finished, no release on "
                                    "its GPU is waited for."),
           Method<CloseSet>("close($self)\n--\n\n")}});
  module.def("open_streams", OpenStreams, py::arg("context"), py::arg("priority"),
             py::arg("hardware_queues"), py::arg("name") = "gpustream");
  module.def("name_stream", NameStream, py::arg("stream"), py::arg("name"));
  module.attr("CAN_NAME_STREAMS") = CanNameStreams();
}

}  // namespace gpustream::bindings
