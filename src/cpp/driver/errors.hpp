// The core's exceptions. Each has a Python class of the same name.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>

namespace gpustream {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class ConfigError : public Error {
 public:
  using Error::Error;
};

class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

class ConflictError : public Error {
 public:
  using Error::Error;
};

class ClosedError : public Error {
 public:
  using Error::Error;
};

// A wait passed its deadline. Python has its built-in TimeoutError for it.
class TimeoutError : public Error {
 public:
  using Error::Error;
};

class DriverError : public Error {
 public:
  // `call` must be a literal.
  DriverError(const std::string& message, CUresult code, const char* call)
      : Error(message), code_(code), call_(call) {}

  CUresult code() const noexcept { return code_; }
  const char* call() const noexcept { return call_; }

 private:
  CUresult code_;
  const char* call_;
};

class NoDriverError : public DriverError {
 public:
  using DriverError::DriverError;
};

// Whether the error ends all CUDA work in the process.
bool IsSticky(CUresult code) noexcept;

// Destructors cannot throw, so they report here and carry on. The default handler writes to
// stderr. A handler is called from any thread, possibly under locks.
using CleanupHandler = void (*)(const char* message) noexcept;
void SetCleanupHandler(CleanupHandler handler) noexcept;
void ReportCleanupFailure(const std::exception& failure) noexcept;

// Runs a step of a destructor, and returns whether it succeeded.
template <typename Step>
bool CleanUp(Step&& step) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception& failure) {
    ReportCleanupFailure(failure);
    return false;
  }
}

}  // namespace gpustream
