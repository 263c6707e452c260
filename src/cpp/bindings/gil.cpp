#include "bindings/gil.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "bindings/module.hpp"

namespace gpustream::bindings {
namespace {

struct Task {
  std::function<void()> run;
  Task* next;
};

std::atomic<Task*> deferred{nullptr};
std::atomic<int> batches_running{0};
thread_local int batches_running_here = 0;
std::atomic<bool> exiting{false};
unsigned long main_thread = 0;

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kLeastWakeCall{1};
constexpr std::chrono::microseconds kTimeToWake{100};
thread_local Clock::time_point own_turn_ends;

void CheckSignals() {
  // Python runs signal handlers in the main thread alone.
  if (PyThread_get_thread_ident() != main_thread) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

int RunDeferredCall(void* /*unused*/) {
  RunDeferred();
  return 0;
}

int RaisePending(void* error) {
  const std::unique_ptr<py::error_already_set> taken(static_cast<py::error_already_set*>(error));
  taken->restore();
  return -1;
}

}  // namespace

WithoutGil::WithoutGil() noexcept : interrupts_(CheckSignals) {}

HandingGilOver::HandingGilOver() noexcept {
  if constexpr (!kHasGil) {
    released_.emplace();
    return;
  }
  // Nothing says whether a thread waits, but waking one takes a system call, which shows.
  const Clock::time_point earlier = Clock::now();
  const Clock::time_point start = Clock::now();
  released_.emplace();
  const bool woke_one = Clock::now() - start > kLeastWakeCall + 2 * (start - earlier);
  handed_over_ = woke_one && start >= own_turn_ends;
  if (handed_over_) std::this_thread::sleep_for(kTimeToWake);
}

HandingGilOver::~HandingGilOver() {
  if (!handed_over_) return;
  // The other thread may be a busy one, so this one's turn is as long as that one's was.
  const Clock::time_point asked = Clock::now();
  released_.reset();
  const Clock::time_point back = Clock::now();
  own_turn_ends = back + (back - asked);
}

void ParkThread() noexcept {
  for (;;) pause();
}

bool IsExiting() noexcept { return exiting; }

void RaiseSoon(const py::error_already_set& error) {
  auto copy = std::make_unique<py::error_already_set>(error);
  if (PyThread_get_thread_ident() == main_thread &&
      Py_AddPendingCall(RaisePending, copy.get()) == 0) {
    copy.release();  // NOLINT(bugprone-unused-return-value): the call owns it
  } else {
    copy->discard_as_unraisable("gpustream");
  }
}

void Defer(std::function<void()> task) noexcept {
  // Leaked if it is too late to run, as its captures may need the GIL.
  auto* node = new (std::nothrow) Task{std::move(task), deferred.load()};
  if (node == nullptr) return;
  Task* head = node->next;
  while (!deferred.compare_exchange_weak(head, node)) node->next = head;
  if (head == nullptr && !exiting) Py_AddPendingCall(RunDeferredCall, nullptr);
}

void RunDeferred() noexcept {
  if (deferred.load() == nullptr) return;
  const py::error_scope error_in_flight;
  ++batches_running;
  ++batches_running_here;
  for (Task* next = deferred.exchange(nullptr); next != nullptr;) {
    const std::unique_ptr<Task> task(std::exchange(next, next->next));
    try {
      task->run();
    } catch (const abi::__forced_unwind&) {
      ParkThread();
    } catch (...) {
      SetPythonError();
      PyErr_WriteUnraisable(nullptr);
    }
  }
  --batches_running_here;
  --batches_running;
}

bool IsDeferredRunningElsewhere() noexcept {
  const int running = batches_running;
  return running > 0 && running > batches_running_here;
}

bool IsDeferredRunningHere() noexcept { return batches_running_here > 0; }

std::shared_ptr<void> KeepAlive(py::handle object) {
  RunDeferred();
  return {object.inc_ref().ptr(), [](PyObject* kept) { Defer([kept] { Py_DECREF(kept); }); }};
}

void BindGil(py::module_& module) {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  module.def("run_deferred", RunDeferred);
  py::module_::import("atexit").attr("register")(py::cpp_function([] {
    exiting = true;
    RunDeferred();
  }));
}

}  // namespace gpustream::bindings
