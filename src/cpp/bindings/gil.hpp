// Letting go of the GIL, and getting Python work done from code that may not take it.
//
// A free-threaded build has no GIL, and "with the GIL" then means "attached to the interpreter".
// Blocking while attached is as bad there: it holds up a collection, which holds up every thread.
#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "stream/wait.hpp"

namespace gpustream::bindings {

namespace py = pybind11;

// The interpreter ends a daemon thread by unwinding its stack, which would run destructors that
// need the GIL. Such a thread stays here instead, as it does from Python 3.14 on.
[[noreturn]] void ParkThread() noexcept;

// Releases the GIL around driver calls. Use it in place of pybind11's guard, which aborts the
// process when a daemon thread comes back during the interpreter's exit.
class BrieflyWithoutGil {
 public:
  BrieflyWithoutGil() noexcept : state_(PyEval_SaveThread()) {}
  BrieflyWithoutGil(const BrieflyWithoutGil&) = delete;
  BrieflyWithoutGil& operator=(const BrieflyWithoutGil&) = delete;
  ~BrieflyWithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (const abi::__forced_unwind&) {
      ParkThread();
    }
  }

 private:
  PyThreadState* state_;
};

// The same for a scope that waits for queued work: Ctrl-C ends the wait.
class WithoutGil {
 public:
  WithoutGil() noexcept;

 private:
  InterruptScope interrupts_;
  BrieflyWithoutGil released_;
};

// The same for a call that is made often and seldom waits. CPython lets a thread take the GIL
// straight back, which restarts the switch interval of one that waits for it, so that one could
// wait for good. This stays away until it has had its chance.
class HandingGilOver {
 public:
  HandingGilOver() noexcept;
  HandingGilOver(const HandingGilOver&) = delete;
  HandingGilOver& operator=(const HandingGilOver&) = delete;
  ~HandingGilOver();

 private:
  std::optional<WithoutGil> released_;
  bool handed_over_ = false;
};

// Guards the few instructions that change a Python object's state. Where there is a GIL, that does
// it. Under one, call no Python and no driver, and take no other lock.
#ifdef Py_GIL_DISABLED
inline constexpr bool kHasGil = false;
using ObjectLock = std::mutex;
#else
inline constexpr bool kHasGil = true;
struct ObjectLock {
  void lock() noexcept {}
  void unlock() noexcept {}
};
#endif

// Once this is true, a thread that asks for the GIL may never get it.
bool IsExiting() noexcept;

// For code that cannot raise. The main thread raises `error`, such as a KeyboardInterrupt, as soon
// as it runs Python code again. Any other thread reports it as unraisable.
void RaiseSoon(const py::error_already_set& error);

// Has `task` run and be destroyed soon, with the GIL. May be called from any thread, under any
// lock. Tasks that come once the interpreter is exiting are dropped.
void Defer(std::function<void()> task) noexcept;
// Runs them now, since the interpreter does so only while its main thread is running.
void RunDeferred() noexcept;
// Whether another thread has taken tasks and not yet finished them.
bool IsDeferredRunningElsewhere() noexcept;
bool IsDeferredRunningHere() noexcept;

// A reference that may be dropped wherever Defer may be called.
std::shared_ptr<void> KeepAlive(py::handle object);

}  // namespace gpustream::bindings
