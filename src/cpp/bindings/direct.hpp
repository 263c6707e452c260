// Python types on CPython's own calling convention. A pybind11 method costs about 100 ns before it
// does anything and a pybind11 object 300, which is more than these calls take in all.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>

#include <array>
#include <chrono>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "bindings/gil.hpp"
#include "bindings/module.hpp"
#include "driver/fork.hpp"

namespace gpustream::bindings {

struct BoxHead {
  PyObject object;
  PyObject* weak_references;
};

// A Python object that holds a T.
template <typename T>
struct Box {
  BoxHead head;
  T value;

  static inline PyTypeObject* type = nullptr;

  template <typename... Args>
  static py::object Make(Args&&... args) {
    Box* box = PyObject_New(Box, type);
    if (box == nullptr) throw py::error_already_set();
    box->head.weak_references = nullptr;
    new (&box->value) T{std::forward<Args>(args)...};
    return py::reinterpret_steal<py::object>(&box->head.object);
  }

  static bool Holds(py::handle object) noexcept { return Py_TYPE(object.ptr()) == type; }
  // Unchecked: CPython has checked a method's `self`.
  static T& Of(py::handle object) noexcept { return reinterpret_cast<Box*>(object.ptr())->value; }

  static void Deallocate(PyObject* object) noexcept {
    auto* box = reinterpret_cast<Box*>(object);
    // Without a GIL, another thread may be changing the list.
    if (!kHasGil || box->head.weak_references != nullptr) PyObject_ClearWeakRefs(object);
    if (!InForkedChild()) box->value.~T();
    PyObject_Free(object);
    Py_DECREF(type);
  }
};

// A method's parameters, read from the first line of its docstring, as `inspect` reads them:
// "allocate($self, nbytes, stream=None)". Every default arrives as None.
struct Signature {
  Signature() = default;
  explicit Signature(const std::string& doc);
  void Bind(PyObject* const* args, std::size_t count, PyObject* keywords,
            std::span<py::handle> bound) const;

  std::string name;
  std::vector<std::string> parameters;
  std::size_t required = 0;
  std::size_t positional = 0;
};

template <typename Call>
PyObject* CallFromPython(Call&& call) noexcept {
  try {
    RefuseInForkedChild();
    if constexpr (std::is_void_v<decltype(call())>) {
      call();
      Py_RETURN_NONE;
    } else {
      return py::object(call()).release().ptr();
    }
  } catch (const abi::__forced_unwind&) {
    ParkThread();
  } catch (...) {
    SetPythonError();
    return nullptr;
  }
}

// `Function` takes `self` and its arguments as handles, and returns an object or nothing.
template <auto Function>
struct Direct;

template <typename Result, typename... Handles, Result (*Function)(py::handle, Handles...)>
struct Direct<Function> {
  static inline Signature& signature = *new Signature;

  template <typename Unused>
  static PyObject* CallBare(PyObject* self, Unused /*unused*/ = nullptr) noexcept {
    return CallFromPython([&] { return Function(self); });
  }

  static PyObject* Call(PyObject* self, PyObject* const* args, Py_ssize_t given,
                        PyObject* keywords) noexcept {
    return CallFromPython([&] {
      const auto count = static_cast<std::size_t>(given);
      std::array<py::handle, sizeof...(Handles)> bound;
      if (keywords == nullptr && count >= signature.required && count <= signature.positional) {
        for (std::size_t i = 0; i < bound.size(); ++i) bound[i] = i < count ? args[i] : Py_None;
      } else {
        signature.Bind(args, count, keywords, bound);
      }
      return std::apply([&](auto... each) { return Function(self, each...); }, bound);
    });
  }

  static PyMethodDef Describe(const char* doc) {
    signature = Signature(doc);
    const char* name = signature.name.c_str();
    if constexpr (sizeof...(Handles) == 0) {
      return {name, CallBare<PyObject*>, METH_NOARGS, doc};
    } else {
      const auto call = reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Call));
      return {name, call, METH_FASTCALL | METH_KEYWORDS, doc};
    }
  }
};

template <auto Function>
PyMethodDef Method(const char* doc) {
  return Direct<Function>::Describe(doc);
}

template <auto Function>
PyGetSetDef Property(const char* name, const char* doc) {
  return {name, Direct<Function>::template CallBare<void*>, nullptr, doc, nullptr};
}

template <auto Function>
PyType_Slot UnarySlot(int slot) {
  constexpr unaryfunc kCall = [](PyObject* self) { return Direct<Function>::CallBare(self, self); };
  return {slot, reinterpret_cast<void*>(kCall)};
}

struct TypeDescription {
  const char* name;  // with its module
  const char* doc;
  std::vector<PyMethodDef> methods;
  std::vector<PyGetSetDef> properties = {};
  std::vector<PyType_Slot> slots = {};
};

PyTypeObject* MakeType(py::module_& module, TypeDescription description, int size,
                       destructor deallocate);

// Python code can neither instantiate nor subclass the type.
template <typename T>
void AddType(py::module_& module, TypeDescription description) {
  Box<T>::type = MakeType(module, std::move(description), sizeof(Box<T>), Box<T>::Deallocate);
}

// Takes whatever has `__index__`. Overflow saturates.
inline Py_ssize_t ToInteger(py::handle number) {
  const Py_ssize_t value = PyNumber_AsSsize_t(number.ptr(), nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
  return value;
}

// Takes whatever has `__float__`, from 0 up. `name` is the argument's, for the message.
std::chrono::nanoseconds ToDuration(py::handle seconds, const char* name);

inline Deadline ToDeadline(py::handle timeout) {
  if (timeout.is_none()) return kNever;
  return std::chrono::steady_clock::now() + ToDuration(timeout, "timeout");
}

[[noreturn]] void ThrowWrongType(const char* expected, py::handle given);

}  // namespace gpustream::bindings
