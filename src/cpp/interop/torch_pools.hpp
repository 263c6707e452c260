// PyTorch's private pools, those of graphs and of MemPools, on segments that a device pays for.
//
// PyTorch goes on carving and reusing a pool's memory by its own rules, which graphs and
// torch.compile depend on. Only where the segments come from changes. A segment is a live chunk, so
// nothing else uses it and it never moves. It goes back once its pool has no holder and no tensor.
// PyTorch 2.11 allows that only while no capture or MemPool is open, and 2.13 never gives back the
// memory of a capture that failed.
//
// Lock order: `creating_`, PyTorch's allocator lock, `mutex_`.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "interop/torch_memory.hpp"
#include "interop/torch_private.hpp"

namespace gpustream {

class TorchPools {
 public:
  using Key = std::pair<torch::Gpu, torch::PoolId>;

  // The pool that an allocation goes to. While it lives, new segments of this thread are for it.
  class Destination {
   public:
    Destination(Key pool, std::shared_ptr<VirtualDevice> payer, bool foreign = false);
    Destination(const Destination&) = delete;
    Destination& operator=(const Destination&) = delete;
    ~Destination();

    const Key key;
    const std::shared_ptr<VirtualDevice> device;  // of the block in which the pool was last entered
    const bool is_foreign;

   private:
    const Destination* outer_;
  };

  static TorchPools& Get();

  // In place of PyTorch's methods of these names.
  void Hold(Key key, std::shared_ptr<void> segment_source);
  void SetLastResort(Key key, bool is_one);
  void Begin(Key key, torch::StreamFilter filter);
  void End(Key key);
  void Release(Key key);
  void EmptyCache(torch::PoolId id);

  // Whether the pool's segments come from the user's allocator, or it is older than the hooks.
  bool IsForeign(Key key);

  // These two are for any tensor of PyTorch's allocator. `deleter` is PyTorch's for it.
  void RecordTensor(void* pointer, torch::Device device, torch::Deleter deleter,
                    torch::Stream stream);
  void FreeTensor(void* pointer, torch::Deleter deleter) noexcept;
  // Before PyTorch rearranges a pool's tensors by itself.
  void TellOfAllReaders();

  bool any_open() const noexcept { return any_open_; }
  // Sets `found` if PyTorch would serve the stream from a pool, in this thread.
  void FindDestination(torch::Gpu gpu, CUstream stream, std::optional<Destination>& found);
  // The device's pools that their users have offered for when all else fails (use_on_oom).
  std::vector<Key> LastResortsOf(const VirtualDevice& device);
  bool IsInSegment(void* pointer);
  // The loan of the tensor or the segment that a live tensor lies in, if it is under a cap.
  std::optional<Loan> FindLoan(void* pointer);
  // PyTorch has carved a tensor from a pool. If it lies in a swappable segment and was not made in
  // a swappable block of the same device, that segment stays on the card from now on.
  void KeepIfReused(void* pointer, const VirtualDevice* pools_device);
  // At the end of a swappable block. A workspace of a stream that the device did not make may next
  // be used by anybody, so it stays on the card.
  void KeepSharedWorkspaces(const VirtualDevice& device);

  // The pool that this thread began last.
  static std::optional<Key> BegunLast() noexcept;
  // Ends a pool that a failed capture left open. Some releases would keep it so for good.
  void Abandon(Key key);
  // A graph of this pool has been queued on the current stream.
  void NoteReplay(torch::PoolId id);
  // Whether that would do anything. It never waits for an allocator.
  bool IsNewReplay(torch::PoolId id);
  // A device has closed. cuBLAS's workspaces on its streams go, once no graph may use them.
  void Retire(const std::set<CUstream>& streams);
  // Gives back what dead pools hold, as far as PyTorch allows just now.
  void Sweep() noexcept;

 private:
  struct Pool {
    bool held = true;
    bool abandoned = false;
    bool is_last_resort = false;
    bool is_foreign = false;
    std::size_t segments = 0;
    std::weak_ptr<VirtualDevice> device;
    std::set<CUstream> streams;                     // that it was used or captured on
    std::set<CUstream> replayed;                    // that all its segments are recorded on
    std::vector<std::shared_ptr<void>> workspaces;  // of its graphs, which PyTorch has forgotten
  };

  struct Segment {
    Loan loan;
    Key pool;
  };

  // The other streams that use a tensor in a segment. Before PyTorch gives a dead pool back, it
  // waits on the host for each that it knows of, under the lock that all devices need. So it is
  // told only when the pool opens again, as it reuses nothing before, and the tensor's free is put
  // off with that. The segment itself goes back behind those streams.
  struct Readers {
    Key pool;
    torch::Device device;
    torch::Deleter deleter;
    std::map<CUstream, torch::Stream> streams = {};
    bool is_freed = false;
  };

  struct Open {
    Key key;
    torch::StreamFilter filter;
  };

  static void* AllocateSegment(std::size_t nbytes, int gpu, CUstream stream);
  void* AddSegment(const Route& route, std::size_t nbytes, Purpose purpose);
  // False if it is not one.
  bool FreeSegment(void* pointer) noexcept;
  // Null if PyTorch has no such pool.
  static std::optional<int> CountHolds(Key key);
  bool IsOpen(Key key);
  // Call it under `mutex_`. Null if the address is in none.
  const Segment* FindSegment(void* pointer) const;
  // Removes the entries that `wanted` picks, and does the frees that they put off.
  void SettleReaders(bool tell_torch, const std::function<bool(const Readers&)>& wanted);
  void DropWorkspaces();
  // Before a capture, so that graphs of two payers, which may run at once, share no workspace.
  void SetWorkspacesAside(CUstream stream, Key key, const std::shared_ptr<VirtualDevice>& device);

  std::recursive_mutex creating_;
  std::shared_ptr<void> source_;  // guarded by `creating_`, and kept for good
  std::mutex mutex_;              // never held while an allocator is called or destroyed
  std::map<Key, Pool> pools_;
  std::map<CUdeviceptr, Segment> segments_;
  std::map<void*, Readers> readers_;
  std::vector<Open> open_;  // innermost last
  std::set<CUstream> retired_;
  std::atomic<bool> any_open_ = false;
  std::atomic<bool> any_readers_ = false;
  std::atomic<bool> any_dead_ = false;       // a pool that nobody holds has segments
  std::atomic<bool> sweep_refused_ = false;  // until a pool ends
};

// While it lives, this thread's calls cannot ruin another thread's capture. PyTorch's allocator
// waits on events, and is left corrupt if that fails.
class RelaxedCapture {
 public:
  RelaxedCapture() { TorchDriver().ThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { TorchDriverIfLoaded()->ThreadExchangeStreamCaptureMode.Release(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace gpustream
