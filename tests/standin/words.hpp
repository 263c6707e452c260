// How the code that build.py generates passes a call on without repeating NVIDIA's signatures: on
// 64-bit Linux a caller may pass more or fewer integers and pointers than a function reads.
#pragma once

#include <cstdint>

namespace standin {

using Word = std::uintptr_t;

}  // namespace standin

// No driver call takes more arguments than these, which are as many as cuLaunchKernel's.
#define STANDIN_WORDS a0, a1, a2, a3, a4, a5, a6, a7, a8, a9, a10
#define STANDIN_PARAMETERS                                                                      \
  standin::Word a0, standin::Word a1, standin::Word a2, standin::Word a3, standin::Word a4,     \
      standin::Word a5, standin::Word a6, standin::Word a7, standin::Word a8, standin::Word a9, \
      standin::Word a10
#define STANDIN_PASS_TO(function) \
  reinterpret_cast<int (*)(STANDIN_PARAMETERS)>(function)(STANDIN_WORDS)
