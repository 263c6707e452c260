// How the stand-in reaches the simulated driver, and how it owns up to what it lacks.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "../relaxed_capture.hpp"

namespace standin {

// The simulator's form of `name` in CUDA `version`, or null if it has none.
void* FindSimulated(const char* name, int version);
CUresult LookUpSimulated(const char* name, void** function, int version, cuuint64_t flags,
                         CUdriverProcAddressQueryResult* status);

// Prints and records the name, and returns the code that both APIs have for "not supported".
int ReportMissing(const char* name);
// The message for that code, which names the last function that this thread missed.
const char* DescribeMissing();

}  // namespace standin

// The simulator's own function, where the stand-in has put another in front of it.
#define STANDIN_SIMULATED(name, version)                                    \
  ([] {                                                                     \
    static void* const function = ::standin::FindSimulated(#name, version); \
    return reinterpret_cast<PFN_##name##_v##version>(function);             \
  }())
