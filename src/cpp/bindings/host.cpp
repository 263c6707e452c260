// What the ledger needs of the core: files that die with their process, and urgency.
#include <cerrno>
#include <string>
#include <system_error>

#include "bindings/gil.hpp"
#include "bindings/module.hpp"
#include "bindings/pacer.hpp"
#include "stream/unshared_file.hpp"
#include "stream/urgency_board.hpp"

namespace gpustream::bindings {
namespace {

template <typename Call>
auto RaisingOsError(Call&& call) {
  try {
    return call();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

}  // namespace

void BindHost(py::module_& module) {
  py::class_<UnsharedFile>(module, "UnsharedFile")
      .def(py::init([](int folder, const std::string& name, int flags) {
             return RaisingOsError(
                 [&] { return std::make_unique<UnsharedFile>(folder, name, flags); });
           }),
           py::arg("folder"), py::arg("name"), py::arg("flags"))
      .def("fileno", &UnsharedFile::descriptor)
      .def("close", &UnsharedFile::Close);

  py::class_<UrgencyBoard, std::shared_ptr<UrgencyBoard>>(module, "UrgencyBoard")
      .def(py::init(&UrgencyBoard::Open), py::arg("card"))
      .def(
          "move_to",
          [](UrgencyBoard& board, int folder) { RaisingOsError([&] { board.MoveTo(folder); }); },
          py::arg("folder"))
      .def(
          "add",
          [](const std::shared_ptr<UrgencyBoard>& board, py::handle pacer, int rank) {
            ToPacer(pacer)->Join(board, rank);
          },
          py::arg("pacer"), py::arg("rank"))
      .def("has_member_above", &UrgencyBoard::HasMemberAbove, py::arg("rank"))
      .def("close", &UrgencyBoard::Close, py::call_guard<BrieflyWithoutGil>());
}

}  // namespace gpustream::bindings
