// The bodies that build.py gives to the functions that are not written out here.
#pragma once

#include "../words.hpp"

namespace standin {

// The driver's functions that these libraries call. A null name ends them.
struct DriverCall {
  const char* name;
  int version;
};
extern const DriverCall kDriverCalls[];

struct LibraryHandle;
void* DriverFunction(int index);
int ReportMissing(const char* name);
int Compute(const LibraryHandle* handle);

}  // namespace standin

#define STANDIN_MISSING(symbol) \
  extern "C" int symbol() { return standin::ReportMissing(#symbol); }

#define STANDIN_DOES_NOTHING(symbol) \
  extern "C" int symbol() { return 0; }

#define STANDIN_MAKES_DESCRIPTOR(symbol)     \
  extern "C" int symbol(void** descriptor) { \
    static char opaque;                      \
    *descriptor = &opaque;                   \
    return 0;                                \
  }

#define STANDIN_COMPUTES(symbol) \
  extern "C" int symbol(const standin::LibraryHandle* handle) { return standin::Compute(handle); }

#define STANDIN_FROM_DRIVER(symbol, index)                                  \
  extern "C" [[gnu::visibility("hidden")]] int symbol(STANDIN_PARAMETERS) { \
    return STANDIN_PASS_TO(standin::DriverFunction(index));                 \
  }
