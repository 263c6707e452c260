#include "bindings/module.hpp"

#include <array>

namespace gpustream::bindings {
namespace {

void BindAll(py::module_& module) {
  BindGil(module);
  BindErrors(module);
  BindDriver(module);
  BindEvent(module);
  BindStream(module);
  BindStreamSet(module);
  BindHostBuffer(module);
  BindBuffer(module);
  BindMemory(module);
  BindSwapping(module);
  BindTracing(module);
  BindProbe(module);
  BindInterop(module);
  BindBench(module);
  BindHost(module);
}

int ExecuteModule(PyObject* object) noexcept {
  // The types and the deferred queue belong to the process. This comes before any use of pybind11,
  // which can deadlock in a subinterpreter.
  if (PyInterpreterState_Get() != PyInterpreterState_Main()) {
    PyErr_SetString(PyExc_ImportError,
                    "gpustream cannot use a GPU from a subinterpreter. Run it in the main "
                    "interpreter: under mod_wsgi, set WSGIApplicationGroup %{GLOBAL}.");
    return -1;
  }
  static PyObject* first = nullptr;  // guarded by the import lock
  if (first != nullptr) return PyDict_Merge(PyModule_GetDict(object), PyModule_GetDict(first), 0);
  try {
    auto module = py::reinterpret_borrow<py::module_>(object);
    BindAll(module);
    first = module.release().ptr();
    return 0;
  } catch (...) {
    SetPythonError();
    return -1;
  }
}

}  // namespace
}  // namespace gpustream::bindings

PyMODINIT_FUNC PyInit__core() {  // NOLINT(bugprone-reserved-identifier): Python's name for it
  static std::array slots{
      PyModuleDef_Slot{Py_mod_exec, reinterpret_cast<void*>(gpustream::bindings::ExecuteModule)},
#ifdef Py_GIL_DISABLED
      PyModuleDef_Slot{Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
      PyModuleDef_Slot{0, nullptr}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "_core", nullptr, 0,      nullptr,
                                slots.data(),          nullptr, nullptr, nullptr};
  return PyModuleDef_Init(&definition);
}
