// What the driver's kinds of memory share. All of it is the simulator's, so cuMemGetInfo shows it.
#pragma once

#include <mutex>
#include <optional>

#include "simulator.hpp"

namespace standin {

// Guards the tables of every kind of memory. It is never held while waiting for queued work.
inline std::recursive_mutex memory_mutex;

constexpr size_t RoundUp(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// A range of addresses that may have memory behind it. It belongs to no context.
struct Pages {
  CUresult Reserve(CUdevice gpu, size_t wanted_bytes);
  CUresult Map();
  void Unmap();

  CUdevice device = 0;
  CUdeviceptr address = 0;
  size_t bytes = 0;
  bool mapped = false;
};

// The last point in a stream at which some memory is needed.
class LastUse {
 public:
  void Record(CUstream stream);
  bool IsOver();

 private:
  CUevent event_ = nullptr;
};

// Each returns nothing if the address is not of its kind.
std::optional<CUresult> FreeToPool(CUdeviceptr address, CUstream stream);
std::optional<CUresult> FreeGraphMemory(CUdeviceptr address, CUstream stream);

// The graph that `stream` is capturing, or null.
CUgraph CapturedGraph(CUstream stream);
CUresult AllocateInCapture(CUgraph graph, CUdevice device, size_t bytes, CUdeviceptr* address);

// Frees the memory whose last reference was an exported file that has since been closed.
void NoticeClosedExports();

}  // namespace standin
