// Whose budget pays for an allocation that names only a stream.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "interop/loans.hpp"
#include "stream/stream_set.hpp"

namespace gpustream {

// An open virtual device, as PyTorch's hooks see it.
class Tenant {
 public:
  Tenant(std::shared_ptr<Allocator> memory, std::shared_ptr<GpuStream> own, bool has_cap = true)
      : allocator(std::move(memory)), stream(std::move(own)), capped(has_cap) {}

  Context& gpu() const noexcept { return stream->context()->primary(); }
  bool IsOn(const Driver& driver, int ordinal) const noexcept {
    return &gpu().driver() == &driver && gpu().ordinal() == ordinal;
  }

  // The streams that PyTorch has allocated on, and so may keep workspaces for.
  void NoteStream(CUstream handle);
  std::set<CUstream> NotedStreams();

  const std::shared_ptr<Allocator> allocator;
  const std::shared_ptr<GpuStream> stream;
  const bool capped;
  const std::shared_ptr<Account> account = std::make_shared<Account>();

 private:
  std::mutex mutex_;
  std::set<CUstream> noted_;
  std::atomic<CUstream> noted_last_ = CU_STREAM_PER_THREAD;  // which PyTorch never passes
};

// Null if nobody pays.
struct Route {
  std::shared_ptr<Tenant> tenant;
  std::shared_ptr<GpuStream> stream;

  explicit operator bool() const noexcept { return tenant != nullptr; }
};

class Routes {
 public:
  static Routes& Get();

  // Charges the set's streams to the tenant, and keeps neither alive.
  void Add(const std::shared_ptr<StreamSet>& streams, const std::shared_ptr<Tenant>& tenant);
  std::vector<std::shared_ptr<Tenant>> TenantsOn(const Driver& driver, int gpu);
  // The virtual device that made the stream. Null once that is closed.
  std::shared_ptr<Tenant> PayerOf(const GpuStream& stream);

  // This thread's use() blocks.
  static void Enter(Route block);
  static void Leave();
  // This thread's innermost block on the GPU.
  static Route BlockOn(const Driver& driver, int gpu);

  // Between these, the tenant pays for the streams of its GPU that are nobody's. They nest.
  void BeginDefault(std::shared_ptr<Tenant> tenant);
  void EndDefault(const std::shared_ptr<Tenant>& tenant);

  // Null for a stream that is not ours. Throws ClosedError if its device is closed.
  Route OfStream(const Driver& driver, CUstream handle);
  // For a stream that is not ours.
  Route OfDefault(const Driver& driver, int gpu, CUstream handle);
  // One of those two, or else the GPU's allocator that only the card limits.
  Route OfAnyone(const Driver& driver, int gpu, CUstream handle);

  // All zero until something is allocated there.
  MemoryStats UncappedStats(const Driver& driver, int gpu);
  void TrimUncapped(const Driver& driver);

 private:
  std::shared_ptr<Tenant> Uncapped(const Driver& driver, int gpu);

  std::mutex capped_mutex_;  // never held while a stream or an allocator may be destroyed
  std::map<std::weak_ptr<StreamSet>, std::weak_ptr<Tenant>, std::owner_less<>> capped_;
  std::vector<std::shared_ptr<Tenant>> defaults_;  // one for each open default block
  std::atomic<bool> has_defaults_ = false;         // spares the common case the lock
  std::mutex uncapped_mutex_;                      // apart, since opening a GPU is slow
  std::map<std::pair<const Driver*, int>, std::shared_ptr<Tenant>> uncapped_;  // never erased from
};

// `tenant` paying for memory on any stream of its GPU.
Route RouteTo(std::shared_ptr<Tenant> tenant, CUstream handle);

}  // namespace gpustream
