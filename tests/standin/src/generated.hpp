// The bodies that build.py gives to the functions that are not written out here.
//
// It includes no CUDA header, so that these need not repeat NVIDIA's signatures: on 64-bit Linux a
// caller may pass more integers and pointers than a function reads.
#pragma once

#include <cstdint>

namespace standin {

using Word = std::uintptr_t;

struct LibraryHandle;
void* FindSimulated(const char* name, int version);
int ReportMissing(const char* name);
int Compute(const LibraryHandle* handle);

// A symbol with a suffix such as _v2 is a name's newest form, and one without is its older one.
inline void* FindDriverCall(const char* name, bool newest) {
  void* older = newest ? nullptr : FindSimulated(name, 12000);
  return older != nullptr ? older : FindSimulated(name, 13000);
}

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

// No driver call that the simulator has takes more than eight arguments, launches aside.
#define STANDIN_DRIVER_CALL(symbol, name)                                                         \
  extern "C" int symbol(standin::Word a, standin::Word b, standin::Word c, standin::Word d,       \
                        standin::Word e, standin::Word f, standin::Word g, standin::Word h) {     \
    static void* const simulated = standin::FindDriverCall(#name, sizeof #symbol > sizeof #name); \
    if (simulated == nullptr) return standin::ReportMissing(#name);                               \
    return reinterpret_cast<decltype(&symbol)>(simulated)(a, b, c, d, e, f, g, h);                \
  }
