#include "bindings/objects.hpp"
#include "stream/event_waits.hpp"

namespace gpustream::bindings {
namespace {

py::int_ EventHandle(py::handle self) {
  return reinterpret_cast<std::uintptr_t>(BorrowEvent(self)->handle());
}

py::bool_ IsDone(py::handle self) { return BorrowEvent(self)->IsDone(); }

void SynchronizeEvent(py::handle self, py::handle timeout) {
  const Deadline deadline = ToDeadline(timeout);
  const Borrowed event = BorrowEvent(self);
  if (event->IsDone()) return;
  const WithoutGil released;
  event->Synchronize(deadline);
}

py::float_ ElapsedMs(py::handle self, py::handle later) {
  return BorrowEvent(self)->ElapsedMs(*BorrowEvent(later));
}

void CloseEvent(py::handle self) { EventBox::Of(self).Close(); }

py::object Await(py::handle self) {
  return py::module_::import("gpustream.runtime.awaiting").attr("wait_for")(self);
}

using WaitsBox = Box<std::shared_ptr<EventWaits>>;

py::object OpenWaits() { return WaitsBox::Make(std::make_shared<EventWaits>()); }

py::int_ Descriptor(py::handle self) { return WaitsBox::Of(self)->descriptor(); }

py::int_ AddWait(py::handle self, py::handle event) {
  return WaitsBox::Of(self)->Add(BorrowEvent(event).Share());
}

void RemoveWait(py::handle self, py::handle key) {
  std::shared_ptr<GpuEvent> event = WaitsBox::Of(self)->Remove(ToInteger(key));
  Drop(event);
}

py::object ToPythonError(const std::exception_ptr& failure) {
  if (!failure) return py::none();
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception&) {
    SetPythonError();
  }
  return py::error_already_set().value();
}

py::list TakeEnded(py::handle self) {
  py::list ended;
  for (const auto& [key, failure] : WaitsBox::Of(self)->TakeEnded()) {
    ended.append(py::make_tuple(key, ToPythonError(failure)));
  }
  return ended;
}

}  // namespace

void BindEvent(py::module_& module) {
  AddType<Closable<GpuEvent>>(
      module,
      {.name = "gpustream.Event",
       .doc = "A point in a stream's work. Until it is first recorded it counts as done. Under "
              "asyncio it can be awaited.",
       .methods = {Method<IsDone>("is_done($self)\n--\n\n"
                                  "Whether the recorded work has finished. Never blocks; raises "
                                  "DriverError if the work failed."),
                   Method<SynchronizeEvent>("synchronize($self, timeout=None)\n--\n\n"
                                            "Block until the recorded work has finished. Raises "
                                            "TimeoutError after `timeout` seconds."),
                   Method<ElapsedMs>("elapsed_ms($self, later)\n--\n\n"
                                     "Milliseconds to `later`. Both must have timing and be done."),
                   Method<CloseEvent>("close($self)\n--\n\n"
                                      "Release the event. A second call does nothing.")},
       .properties = {Property<EventHandle>("handle", "The CUevent, as an integer.")},
       .slots = {UnarySlot<Await>(Py_am_await)}});
  AddType<std::shared_ptr<EventWaits>>(
      module, {.name = "gpustream._core.EventWaits",
               .doc = "One event loop's waits. Its descriptor is readable once one has ended.",
               .methods = {Method<Descriptor>("fileno($self)\n--\n\n"),
                           Method<AddWait>("add($self, event)\n--\n\n"),
                           Method<RemoveWait>("remove($self, key)\n--\n\n"),
                           Method<TakeEnded>("take_ended($self)\n--\n\n")}});
  module.def("open_event_waits", OpenWaits);
}

}  // namespace gpustream::bindings
