// The extension's topics, one file each.
#pragma once

#include <pybind11/pybind11.h>

namespace gpustream::bindings {

namespace py = pybind11;

void BindGil(py::module_& module);
void BindErrors(py::module_& module);
void BindDriver(py::module_& module);
void BindEvent(py::module_& module);
void BindStream(py::module_& module);
void BindStreamSet(py::module_& module);
void BindHostBuffer(py::module_& module);
void BindBuffer(py::module_& module);
void BindMemory(py::module_& module);
void BindSwapping(py::module_& module);
void BindTracing(py::module_& module);
void BindProbe(py::module_& module);
void BindInterop(py::module_& module);
void BindBlocks(py::module_& module);
void BindTorch(py::module_& module);
void BindEscapes(py::module_& module);
void BindBench(py::module_& module);
void BindHost(py::module_& module);

// While an exception is being handled: makes it Python's current error.
void SetPythonError() noexcept;

}  // namespace gpustream::bindings
