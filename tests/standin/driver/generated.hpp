// The bodies that build.py gives to the driver's functions that are not written out here.
#pragma once

#include "../words.hpp"

namespace standin {

// One row for each typedef of cudaTypedefs.h, oldest first. A null name ends them.
struct Form {
  const char* name;
  int version;
  bool per_thread;
  void* function;
};
extern const Form kForms[];

void* FindSimulated(const char* name, int version);
int ReportMissing(const char* name);

// What the null stream means to a per-thread form: CU_STREAM_PER_THREAD.
inline void MakePerThread(Word& stream) {
  if (stream == 0) stream = 2;
}

}  // namespace standin

#define STANDIN_DECLARE(symbol) extern "C" int symbol(STANDIN_PARAMETERS);

#define STANDIN_FROM_SIMULATOR(symbol, name, version)                      \
  extern "C" int symbol(STANDIN_PARAMETERS) {                              \
    static void* const simulated = standin::FindSimulated(#name, version); \
    if (simulated == nullptr) return standin::ReportMissing(#name);        \
    return STANDIN_PASS_TO(simulated);                                     \
  }

#define STANDIN_PER_THREAD(symbol, legacy, change_streams) \
  extern "C" int symbol(STANDIN_PARAMETERS) {              \
    change_streams;                                        \
    return legacy(STANDIN_WORDS);                          \
  }
