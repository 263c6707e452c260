#include "bindings/pacer.hpp"

namespace gpustream::bindings {
namespace {

using std::chrono::nanoseconds;
using Seconds = std::chrono::duration<double>;

py::float_ Pace(py::handle self, py::handle depth, py::handle max_wait_s) {
  const Py_ssize_t steps = ToInteger(depth);
  const nanoseconds max_wait = ToDuration(max_wait_s, "max_wait_s");
  if (steps < 1) throw ConfigError("depth counts the next step too, so it is at least 1");

  const Borrowed pacer = BorrowPacer(self);
  nanoseconds waited{};
  {
    const HandingGilOver released;
    waited = pacer->Pace(steps, max_wait);
  }
  return Seconds(waited).count();
}

py::float_ Waited(py::handle self) { return Seconds(BorrowPacer(self)->waited()).count(); }

void Enter(py::handle self) { BorrowPacer(self)->BeginUrgent(); }

// Keeps the GIL: getting it back can cost the urgent thread a whole switch interval.
void Exit(py::handle self, py::handle /*type*/, py::handle /*error*/, py::handle /*traceback*/) {
  BorrowPacer(self)->EndUrgent();
}

}  // namespace

void BindPacer(py::module_& module) {
  AddType<Closable<Pacer>>(
      module, {.name = "gpustream._core.Pacer",
               .doc = "A device's part in pacing. As a context manager, an urgent section.",
               .methods = {Method<Pace>("pace($self, depth, max_wait_s)\n--\n\n"),
                           Method<Enter>("__enter__($self)\n--\n\n"),
                           Method<Exit>("__exit__($self, type, error, traceback)\n--\n\n")},
               .properties = {Property<Waited>("waited_s", "All that pace() has returned.")}});
  py::class_<PacerGroup, std::shared_ptr<PacerGroup>>(module, "PacerGroup")
      .def(py::init())
      .def(
          "add",
          [](PacerGroup& group, py::handle streams, int priority) {
            return PacerBox::Make(group.Add(ToStreamSet(streams), priority));
          },
          py::arg("streams"), py::arg("priority"));
}

}  // namespace gpustream::bindings
