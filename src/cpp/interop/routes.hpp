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
class VirtualDevice {
 public:
  VirtualDevice(std::shared_ptr<Allocator> memory, std::shared_ptr<GpuStream> own)
      : allocator(std::move(memory)), stream(std::move(own)) {}

  Context& gpu() const noexcept { return stream->context()->primary(); }
  bool IsOn(const Driver& driver, int ordinal) const noexcept {
    return &gpu().driver() == &driver && gpu().ordinal() == ordinal;
  }

  // The streams that PyTorch has allocated on, and so may keep workspaces for.
  void NoteStream(CUstream handle);
  std::set<CUstream> NotedStreams();

  const std::shared_ptr<Allocator> allocator;
  const std::shared_ptr<GpuStream> stream;
  const std::shared_ptr<Account> account = std::make_shared<Account>();

 private:
  std::mutex mutex_;
  std::set<CUstream> noted_;
  std::atomic<CUstream> noted_last_ = CU_STREAM_PER_THREAD;  // which PyTorch never passes
};

// Null if nobody pays.
struct Route {
  std::shared_ptr<VirtualDevice> device;
  std::shared_ptr<GpuStream> stream;

  explicit operator bool() const noexcept { return device != nullptr; }
};

// A use() block, for as long as this lives. If it binds its thread, it must end in that thread, and
// after the blocks that the thread has made since.
class OpenBlock {
 public:
  struct Options {
    bool binds_thread;
    bool binds_torch;  // the device pays for this thread's tensors
    bool is_default;   // it pays for those of threads that are in no block
    bool is_swappable;
  };

  OpenBlock(Route its_route, Options options, Hold hold);
  OpenBlock(const OpenBlock&) = delete;
  OpenBlock& operator=(const OpenBlock&) = delete;
  ~OpenBlock();

  // This thread's innermost block on the GPU that binds PyTorch, or null.
  static const Route* InThisThread(const Driver& driver, int gpu) noexcept;
  // Whether this thread's innermost block of that device is swappable. Nothing if it has none.
  static std::optional<bool> IsSwappableHere(const Allocator& allocator) noexcept;
  // Wakes the device. If this thread is in a block, the device stays awake until that ends.
  static void WakeUntilEnd(Allocator& allocator);

  bool holds_others() const noexcept { return !others_.empty(); }
  // It may destroy the memory of a device that was dropped meanwhile, so release the GIL first.
  void LetOthersGo() noexcept { others_.clear(); }

  const Route route;
  const bool is_default;
  std::atomic<bool> is_swappable;

 private:
  friend class Routes;

  const OpenBlock* const outer_;                    // that binds PyTorch
  OpenBlock* const enclosing_;                      // of any kind
  mutable std::shared_ptr<GpuStream> side_stream_;  // the last that it paid for
  const Hold hold_;
  std::map<const Allocator*, Hold> others_;
};

class Routes {
 public:
  static Routes& Get();

  // Charges the set's streams to the device, and keeps neither alive.
  void Add(const std::shared_ptr<StreamSet>& streams, const std::shared_ptr<VirtualDevice>& device);
  std::vector<std::shared_ptr<VirtualDevice>> DevicesOn(const Driver& driver, int gpu);
  // The virtual device that made the stream. Null once that is closed.
  std::shared_ptr<VirtualDevice> PayerOf(const GpuStream& stream);

  // Those of all threads.
  std::vector<Route> OpenBlocksOn(const Driver& driver, int gpu);

  // Whether the device has open blocks, and they are all swappable.
  bool AreBlocksSwappable(const VirtualDevice& device);

  // Null unless an open device made the stream, or it is that of this thread's block.
  Route OfStream(const Driver& driver, CUstream handle);
  // Spares the rest of this thread's block the search, if the route is that block's.
  static void NoteSideStream(const Route& route) noexcept;
  // Who pays on any other stream: this thread's block, or else the GPU's default. backward() runs
  // in a thread that is in no block, so there it is whoever paid for the stream last.
  std::shared_ptr<VirtualDevice> PayerOfOtherStream(const Driver& driver, int gpu, CUstream handle,
                                                    bool (*is_in_backward)());

 private:
  friend class OpenBlock;

  std::mutex mutex_;  // never held while a stream or an allocator may be destroyed
  std::map<std::weak_ptr<StreamSet>, std::weak_ptr<VirtualDevice>, std::owner_less<>> devices_;
  std::vector<const OpenBlock*> open_;
  std::map<CUstream, std::weak_ptr<VirtualDevice>> last_payers_;
  std::atomic<int> defaults_ = 0;  // spares the common case the lock
};

}  // namespace gpustream
