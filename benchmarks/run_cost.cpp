// Prints the nanoseconds of a launch, and of an allocation with its free. run_cost.py builds it.
#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

namespace {

// As NVIDIA's runtime finds its functions.
template <typename Function>
Function Find(const char* name, int version) {
  static const auto look_up = reinterpret_cast<PFN_cuGetProcAddress_v12000>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2"));
  void* found = nullptr;
  look_up(name, &found, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return reinterpret_cast<Function>(found);
}

// The median of rounds that are long enough to hold the work that is done only now and then.
double Nanoseconds(auto call) {
  constexpr int kRounds = 41, kCalls = 20'000;
  double rounds[kRounds];
  for (double& round : rounds) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCalls; ++i) call(i);
    round =
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(rounds);
  return rounds[kRounds / 2] / kCalls;
}

}  // namespace

int main() {
  std::thread([] {}).join();  // until a process has had a second thread, locks skip their atomics
  const auto launch = Find<PFN_cuLaunchKernel_v4000>("cuLaunchKernel", 4000);
  const auto allocate = Find<PFN_cuMemAlloc_v3020>("cuMemAlloc", 3020);
  const auto release = Find<PFN_cuMemFree_v3020>("cuMemFree", 3020);
  CUdeviceptr held[1000];
  int failures = 0;
  for (CUdeviceptr& address : held) failures += allocate(&address, 1000);
  const double launch_ns = Nanoseconds(
      [&](int) { failures += launch(nullptr, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr); });
  const double allocation_ns = Nanoseconds([&](int i) {
    CUdeviceptr& address = held[i % std::size(held)];
    failures += release(address) + allocate(&address, std::size_t{1000} << i % 14);
  });
  std::printf("%f %f\n", launch_ns, allocation_ns);
  return failures != 0;
}
