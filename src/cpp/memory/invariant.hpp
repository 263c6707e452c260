// Checks of the invariants in README.md. Only the C++ tests' builds have them.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace gpustream {

#ifdef GPUSTREAM_CHECK_INVARIANTS
inline constexpr bool kCheckInvariants = true;
#else
inline constexpr bool kCheckInvariants = false;
#endif

// Call it under `if constexpr (kCheckInvariants)`, so that other builds skip the condition too.
inline void Invariant(bool holds, const char* statement) noexcept {
  if (holds) return;
  std::fprintf(stderr, "broken invariant: %s\n", statement);
  std::abort();
}

}  // namespace gpustream
