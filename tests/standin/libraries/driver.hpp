// How the runtime and the libraries reach the driver. They call cuda.h's functions by name, and
// build.py gives each name a private body that calls what cuGetProcAddress answered for it.
#pragma once

#include <cuda.h>

#include "../relaxed_capture.hpp"

namespace standin {

// Prints and records the name, and returns the code that both APIs have for "not supported".
int ReportMissing(const char* name);
// The message for that code, which names the last function that this thread missed.
const char* DescribeMissing();
// The one kernel that every launch runs. It suits any GPU, and computes nothing.
CUfunction AnyKernel();

}  // namespace standin
