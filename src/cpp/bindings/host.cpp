// What the ledger needs of the core: files that die with their process, urgency, and jobs' pages.
#include <cerrno>
#include <string>
#include <system_error>

#include "bindings/gil.hpp"
#include "bindings/module.hpp"
#include "bindings/pacer.hpp"
#include "sharing/job_page.hpp"
#include "sharing/unshared_file.hpp"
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

JobPage* CreateJobPage(const std::string& token, const std::string& ledger, int rank, int pacing,
                       double min_share) {
  JobPage* page = RaisingOsError([&] { return JobPage::Create(token); });
  ledger.copy(page->ledger.data(), page->ledger.size() - 1);
  page->pacing = static_cast<JobPage::Pacing>(pacing);
  page->rank = rank;
  page->min_share = min_share;
  return page;
}

void BindJobPage(py::module_& module) {
  using Bytes = std::uint64_t;
  py::class_<JobPage, std::unique_ptr<JobPage, py::nodelete>> page(module, "JobPage");
  page.attr("CARDS") = JobPage::kCards;
  page.attr("PLACES") = JobPage::kPlaces;
  page.def_static("create", CreateJobPage)
      .def_static("attach", &JobPage::Attach)
      .def_property_readonly("name", [](JobPage& job) { return std::string(job.name.data()); })
      .def_property_readonly(
          "address",
          [](JobPage& job) { return '\0' + std::string(job.name.data(), JobPage::kAddressLength); })
      .def("count_attached", &JobPage::CountAttached)
      .def("note_ledger_opened", [](JobPage& job) { ++job.ledger_openings; })
      .def("set_contested", [](JobPage& job, Bytes cards) { job.contested_cards = cards; })
      .def("clear_place",
           [](JobPage& job, int place) {
             for (JobPage::Card& card : job.cards) card.held_bytes.at(place) = 0;
             job.places_used = std::max<int>(job.places_used, place + 1);
           })
      .def("grant",
           [](JobPage& job, int card, Bytes size_bytes, Bytes granted_bytes) {
             job.cards.at(card).size_bytes = size_bytes;
             job.cards.at(card).granted_bytes = granted_bytes;
           })
      .def("try_add", &JobPage::TryAdd)
      .def("subtract", [](JobPage& job, int card, int place,
                          Bytes bytes) { job.cards.at(card).held_bytes.at(place) -= bytes; })
      .def("held_bytes", &JobPage::Held)
      .def("peak_bytes",
           [](JobPage& job, int card) { return job.cards.at(card).peak_bytes.load(); })
      .def("paused_ns", [](JobPage& job, int card) { return job.cards.at(card).paused_ns.load(); });
}

}  // namespace

void BindHost(py::module_& module) {
  BindJobPage(module);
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
      .def("enrol", &UrgencyBoard::Enrol, py::arg("rank"))
      .def("has_member_above", &UrgencyBoard::HasMemberAbove, py::arg("rank"))
      .def("close", &UrgencyBoard::Close, py::call_guard<BrieflyWithoutGil>());
}

}  // namespace gpustream::bindings
