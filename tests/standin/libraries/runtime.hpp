// What every call of the runtime API does first and last.
#pragma once

#include <cuda_runtime_api.h>

#include "driver.hpp"

namespace standin {

// Notes a failure for cudaGetLastError. The two APIs number alike all that the simulator returns.
cudaError_t Finish(int result);
CUresult StartDriver();
// Keeps the thread's current context, or else gives it the primary one of GPU 0.
CUresult EnsureContext();

// Runs `call`, which needs a driver but no context.
template <typename Call>
cudaError_t WithDriver(Call call) {
  const CUresult started = StartDriver();
  return started != CUDA_SUCCESS ? Finish(started) : Finish(call());
}

template <typename Call>
cudaError_t WithContext(Call call) {
  const CUresult entered = EnsureContext();
  return entered != CUDA_SUCCESS ? Finish(entered) : Finish(call());
}

}  // namespace standin

// A runtime call that is one driver call, with a context made first.
#define STANDIN_FORWARD(call) return ::standin::WithContext([&] { return call; })
