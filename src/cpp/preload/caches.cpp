#include "preload/caches.hpp"

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>

namespace gpustream::preload {
namespace {

struct Cache {
  const char* locked_in = nullptr;
  std::atomic<EmptyCache> empty = nullptr;  // set last
  std::atomic<int> waiting_threads = 0;
};

constinit std::array<Cache, 8> caches;
constinit std::atomic<std::size_t> cache_count = 0;
constinit std::mutex emptying;

bool IsOnTheStack(const char* file) {
  std::array<void*, 32> frames{};
  const int count = backtrace(frames.data(), frames.size());
  return std::any_of(frames.begin(), frames.begin() + count, [&](void* frame) {
    Dl_info found{};
    return dladdr(frame, &found) != 0 && std::strstr(found.dli_fname, file) != nullptr;
  });
}

}  // namespace

void AddCache(const char* locked_in, EmptyCache empty) {
  if (const std::size_t index = cache_count++; index < caches.size()) {
    caches[index].locked_in = locked_in;
    caches[index].empty = empty;
  }
}

void ForgetCaches() {
  const std::lock_guard lock(emptying);
  for (Cache& cache : caches) cache.empty = nullptr;
}

void EmptyCaches(int device) {
  const std::lock_guard lock(emptying);
  for (Cache& cache : caches) {
    if (cache.empty != nullptr && cache.waiting_threads == 0) cache.empty.load()(device);
  }
}

void ResetCachesInChild() { new (&emptying) std::mutex; }

SparedCaches::SparedCaches() {
  for (std::size_t index = 0; index < caches.size(); ++index) {
    Cache& cache = caches[index];
    if (cache.empty == nullptr || *cache.locked_in == 0 || !IsOnTheStack(cache.locked_in)) continue;
    ++cache.waiting_threads;
    spared_ |= 1U << index;
  }
}

SparedCaches::~SparedCaches() {
  for (std::size_t index = 0; index < caches.size(); ++index) {
    if ((spared_ >> index & 1) != 0) --caches[index].waiting_threads;
  }
}

}  // namespace gpustream::preload
