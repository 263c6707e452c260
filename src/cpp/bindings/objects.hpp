// What the Python objects hold. What can change is under the object's ObjectLock. A call first
// takes a reference or a pin of its own, so a close() or free() in another thread is harmless.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "bindings/closable.hpp"
#include "bindings/direct.hpp"
#include "interop/routes.hpp"
#include "memory/allocator.hpp"
#include "memory/chunks.hpp"
#include "memory/host_pool.hpp"
#include "stream/stream_set.hpp"

namespace gpustream::bindings {

struct DeviceStreams : Closable<StreamSet> {
  DeviceStreams(std::shared_ptr<StreamSet> set, int level, std::size_t queues) noexcept
      : Closable(std::move(set)), priority(level), hardware_queues(queues) {}

  int priority;  // what `priority=None` means
  std::size_t hardware_queues;
};

using StreamBox = Box<Closable<GpuStream>>;
using StreamSetBox = Box<DeviceStreams>;
using EventBox = Box<Closable<GpuEvent>>;

// These throw if the object has another type or is closed.
inline Borrowed<GpuEvent> BorrowEvent(py::handle event) {
  if (!EventBox::Holds(event)) ThrowWrongType("a gpustream Event", event);
  return {EventBox::Of(event), "the event is closed"};
}
std::shared_ptr<StreamSet> ToStreamSet(py::handle streams);
std::shared_ptr<GpuStream> ToOwnStream(py::handle stream);
// Ours, or any library's: one with `__cuda_stream__`. A default stream is taken to be on `gpu`.
std::shared_ptr<GpuStream> ToStream(py::handle stream, Context& gpu);

py::object RecordNewEvent(GpuStream& stream);
py::object MakeBlockHandle(std::unique_ptr<OpenBlock> open);

// A virtual device's memory. Its buffers keep it alive.
struct Memory {
  std::shared_ptr<Allocator> allocator;
  std::shared_ptr<HostPool> host_pool;
  std::shared_ptr<GpuStream> stream;  // what `stream=None` means
  // Shared with its host buffers, which may outlive it.
  std::shared_ptr<std::atomic<bool>> closed = std::make_shared<std::atomic<bool>>(false);

  ~Memory();
  std::shared_ptr<GpuStream> StreamFor(py::handle stream_or_none) const;
  Context& gpu() const noexcept { return stream->context()->primary(); }
};

using MemoryBox = Box<Memory>;

inline const Memory& ToMemory(py::handle memory) {
  if (!MemoryBox::Holds(memory)) ThrowWrongType("a Memory", memory);
  return MemoryBox::Of(memory);
}

struct Buffer {
  py::object memory;  // null once the chunk has gone back
  Allocation allocation;
  std::size_t nbytes = 0;
  int pins = 0;
  bool freed = false;
  bool pinned_for_good = false;
  std::atomic<bool> lent = false;
  ObjectLock lock{};
  // Of an array of CuPy's: the function that gives a GPU's current stream, and the array's stream.
  py::object find_current_stream{};
  CUstream array_stream = nullptr;

  ~Buffer() { ReturnChunk(); }
  // For the one thread that leaves the buffer freed and without pins.
  void ReturnChunk() noexcept {
    if (!memory) return;
    if (lent) [[unlikely]] {
      // A free records on the consumers' streams, which their atexit hooks may have destroyed.
      if (Py_IsInitialized() == 0) return static_cast<void>(memory.release());
      EndLoan();
    }
    const py::object owner = std::move(memory);
    Allocator& allocator = *MemoryBox::Of(owner).allocator;
    if (!allocator.TryFree(allocation.chunk)) [[unlikely]] {
      Chunk* chunk = allocation.chunk;
      const BrieflyWithoutGil released;
      // A free that was put off runs on any device's thread.
      IsDeferredRunningHere() ? allocator.FreeSoon(chunk) : allocator.Free(chunk);
    }
  }
  void EndLoan() const noexcept;
};

using BufferBox = Box<Buffer>;

// Keeps a Buffer's chunk in place, whatever calls free(). Made and destroyed with the GIL.
class BufferPin {
 public:
  // Throws if the buffer is freed.
  explicit BufferPin(py::handle buffer);
  BufferPin(const BufferPin& other) noexcept;
  BufferPin& operator=(const BufferPin&) = delete;
  ~BufferPin();

  CUdeviceptr address() const noexcept { return buffer().allocation.address; }
  std::size_t nbytes() const noexcept { return buffer().nbytes; }
  Chunk* chunk() const noexcept { return buffer().allocation.chunk; }
  const Memory& memory() const noexcept { return MemoryBox::Of(buffer().memory); }
  // Throws if the stream is on another GPU. It needs no GIL, and may wait for a page move.
  void RecordStream(const std::shared_ptr<GpuStream>& stream) const;
  // For work that is queued while the result lives. It also wakes a swappable buffer.
  [[nodiscard]] Hold UseOn(const std::shared_ptr<GpuStream>& stream) const;
  // A library has the address from now on. It never waits.
  void Lend() const;

 private:
  Buffer& buffer() const noexcept { return BufferBox::Of(object_); }

  py::object object_;
};

// For work that the program will queue itself. It wakes a swappable chunk, until this thread's
// block ends. Release the GIL first.
void WakeForProgram(Allocator& allocator, const Chunk* chunk);
// What this thread's blocks ask of an allocation.
inline Terms TermsFor(const Allocator& allocator) noexcept {
  return {.swappable = allocator.swaps() && OpenBlock::IsSwappableHere(allocator) == true};
}
std::shared_ptr<Swapper> ToSwapper(py::handle swapper);

void BindPin(py::module_& module);

py::object MakeHostBuffer(const Memory& memory, std::shared_ptr<HostChunk> chunk,
                          std::size_t nbytes);

}  // namespace gpustream::bindings
