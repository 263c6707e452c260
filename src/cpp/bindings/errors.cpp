#include "driver/errors.hpp"

#include <cstring>
#include <string>

#include "bindings/gil.hpp"
#include "bindings/module.hpp"
#include "interop/observer.hpp"

namespace gpustream::bindings {
namespace {

// Never released: errors are raised during the interpreter's exit too, when imports fail.
py::handle errors_module;

// A message may quote a path or a driver's text that is not UTF-8.
py::object ToText(const char* message) {
  const auto size = static_cast<Py_ssize_t>(std::strlen(message));
  return py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(message, size, "replace"));
}

template <typename... Details>
void Raise(const char* class_name, const std::exception& error, Details... details) {
  const py::object type = errors_module.attr(class_name);
  PyErr_SetObject(type.ptr(), type(ToText(error.what()), std::move(details)...).ptr());
}

void Log(const char* level, const char* format, const char* message) {
  const py::object logger = py::module_::import("logging").attr("getLogger")("gpustream");
  logger.attr(level)(format, ToText(message));
}

// The caller gets the exception, and libraries recover from some refusals, so it is no warning.
void LogRefusal(const char* message) { Log("info", "refused: %s", message); }

void RaiseRefusal(const DeviceOutOfMemory& error) {
  using namespace py::literals;
  LogRefusal(error.what());
  const std::string name = error.device.substr(0, error.device.find(' '));  // less its label
  Raise("OutOfMemoryError", error, "device"_a = name, "requested_bytes"_a = error.requested_bytes,
        "in_use_bytes"_a = error.in_use_bytes, "limit_bytes"_a = error.limit_bytes);
}

// Lets other exceptions through.
void RaiseIfOurs(std::exception_ptr exception) {
  try {
    std::rethrow_exception(std::move(exception));
  } catch (const NoDriverError& error) {
    Raise("NoDriverError", error, static_cast<int>(error.code()), error.call());
  } catch (const DriverError& error) {
    Raise("DriverError", error, static_cast<int>(error.code()), error.call());
  } catch (const DeviceOutOfMemory& error) {
    RaiseRefusal(error);
  } catch (const TimeoutError& error) {
    PyErr_SetString(PyExc_TimeoutError, error.what());
  } catch (const OutOfMemoryError& error) {
    LogRefusal(error.what());
    Raise("OutOfMemoryError", error);
  } catch (const ConfigError& error) {
    Raise("ConfigError", error);
  } catch (const ConflictError& error) {
    Raise("ConflictError", error);
  } catch (const ClosedError& error) {
    Raise("ClosedError", error);
  } catch (const Error& error) {
    Raise("Error", error);
  }
}

void LogCleanupFailure(const char* message) noexcept {
  try {
    Defer([text = std::string(message)] {
      Log("warning", "while releasing a resource: %s", text.c_str());
    });
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): nothing can be reported
  }
}

void LogRefusalLater(const OutOfMemoryError& error) noexcept {
  CleanUp([&] { Defer([text = std::string(error.what())] { LogRefusal(text.c_str()); }); });
}

}  // namespace

void SetPythonError() noexcept {
  try {
    RaiseIfOurs(std::current_exception());
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

void BindErrors() {
  errors_module = py::module_::import("gpustream.errors").release();
  py::register_local_exception_translator(RaiseIfOurs);
  SetCleanupHandler(LogCleanupFailure);
  refusal_observer = LogRefusalLater;
}

}  // namespace gpustream::bindings
