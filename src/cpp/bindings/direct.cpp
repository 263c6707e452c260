#include "bindings/direct.hpp"

#include <structmember.h>

#include <algorithm>
#include <cstddef>
#include <sstream>

namespace gpustream::bindings {

Signature::Signature(const std::string& doc) : name(doc.substr(0, doc.find('('))) {
  std::istringstream list(doc.substr(name.size() + 1, doc.find(')') - name.size() - 1));
  bool keyword_only = false;
  for (std::string word; std::getline(list >> std::ws, word, ',');) {
    if (word == "*") keyword_only = true;
    if (word == "*" || word == "$self") continue;
    parameters.push_back(word.substr(0, word.find('=')));
    if (parameters.back() == word) ++required;
    if (!keyword_only) ++positional;
  }
}

void Signature::Bind(PyObject* const* args, std::size_t count, PyObject* keywords,
                     std::span<py::handle> bound) const {
  if (count > positional) {
    throw py::type_error(name + "() takes at most " + std::to_string(positional) +
                         " positional arguments, not " + std::to_string(count));
  }
  std::copy_n(args, count, bound.begin());
  const Py_ssize_t keyword_count = keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords);
  for (Py_ssize_t i = 0; i < keyword_count; ++i) {
    PyObject* keyword = PyTuple_GET_ITEM(keywords, i);
    const auto found = std::ranges::find_if(parameters, [&](const std::string& parameter) {
      return PyUnicode_CompareWithASCIIString(keyword, parameter.c_str()) == 0;
    });
    if (found == parameters.end()) {
      throw py::type_error(name + "() has no argument " + std::string(py::repr(keyword)));
    }
    py::handle& slot = bound[found - parameters.begin()];
    if (slot) throw py::type_error(name + "() got two values for '" + *found + "'");
    slot = args[count + i];
  }
  for (std::size_t i = 0; i < bound.size(); ++i) {
    if (bound[i]) continue;
    if (i < required) throw py::type_error(name + "() needs the argument '" + parameters[i] + "'");
    bound[i] = Py_None;
  }
}

PyTypeObject* MakeType(py::module_& module, TypeDescription description, int size,
                       destructor deallocate) {
  static std::array<PyMemberDef, 2> members{
      {{"__weaklistoffset__", T_PYSSIZET, offsetof(BoxHead, weak_references), READONLY, nullptr}}};
  auto& kept = *new TypeDescription(std::move(description));  // the type points into it for good
  kept.methods.emplace_back();
  kept.properties.emplace_back();
  kept.slots.insert(kept.slots.end(), {{Py_tp_doc, const_cast<char*>(kept.doc)},
                                       {Py_tp_methods, kept.methods.data()},
                                       {Py_tp_getset, kept.properties.data()},
                                       {Py_tp_members, members.data()},
                                       {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                       {0, nullptr}});
  PyType_Spec spec{
      kept.name, size, 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
      kept.slots.data()};
  auto* type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (type == nullptr || PyModule_AddType(module.ptr(), type) != 0) throw py::error_already_set();
  return type;
}

std::chrono::nanoseconds ToDuration(py::handle seconds, const char* name) {
  constexpr double kForever = 1e9;  // beyond any process's life, and far from overflow
  const double value = PyFloat_AsDouble(seconds.ptr());
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  if (!(value >= 0)) throw ConfigError(std::string(name) + " must be 0 or more seconds");
  const std::chrono::duration<double> duration(std::min(value, kForever));
  return std::chrono::duration_cast<std::chrono::nanoseconds>(duration);
}

void ThrowWrongType(const char* expected, py::handle given) {
  throw py::type_error(std::string("expected ") + expected + ", not " +
                       Py_TYPE(given.ptr())->tp_name);
}

}  // namespace gpustream::bindings
