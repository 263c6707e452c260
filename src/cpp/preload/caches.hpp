// Libraries that keep freed memory, and that the Python layer knows how to empty.
#pragma once

#include <cstdint>

namespace gpustream::preload {

using EmptyCache = void (*)(int device);

// `locked_in` is part of the name of the file whose code holds the cache's lock while it allocates,
// or empty. Both arguments must last until ForgetCaches.
void AddCache(const char* locked_in, EmptyCache empty);
// Waits for a cache that is being emptied, since that must not go on while Python shuts down.
void ForgetCaches();
void EmptyCaches(int device);
void ResetCachesInChild();

// While a library waits for memory with its own lock held, emptying its cache would wait for it in
// turn. So the caches of those on this thread's stack are left alone. They empty their own next.
class SparedCaches {
 public:
  SparedCaches();
  SparedCaches(const SparedCaches&) = delete;
  SparedCaches& operator=(const SparedCaches&) = delete;
  ~SparedCaches();

 private:
  std::uint32_t spared_ = 0;  // a bit each
};

}  // namespace gpustream::preload
