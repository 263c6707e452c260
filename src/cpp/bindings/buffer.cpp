#include <string_view>

#include "bindings/objects.hpp"
#include "interop/loans.hpp"
#include "memory/copy.hpp"

namespace gpustream::bindings {
namespace {

bool IsFreed(Buffer& buffer) {
  const std::lock_guard lock(buffer.lock);
  return buffer.freed;
}

[[noreturn]] void ThrowFreed() { throw ClosedError("the buffer is freed"); }

// An object's contiguous bytes, which stay in place while this lives.
class HostBytes {
 public:
  HostBytes(py::handle object, int flags) {
    if (PyObject_CheckBuffer(object.ptr()) == 0) {
      ThrowWrongType("a Buffer, or host memory with the buffer protocol", object);
    }
    if (PyObject_GetBuffer(object.ptr(), &view_, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
      throw py::error_already_set();
    }
  }
  HostBytes(const HostBytes&) = delete;
  HostBytes& operator=(const HostBytes&) = delete;
  ~HostBytes() { PyBuffer_Release(&view_); }

  void* data() const {
    if (HoldsObjects()) throw py::type_error("an array of Python objects cannot be copied");
    return view_.buf;
  }
  std::size_t nbytes() const noexcept { return view_.len; }

 private:
  // In a struct format, field names stand between colons.
  bool HoldsObjects() const noexcept {
    bool in_name = false;
    for (const char code : std::string_view(view_.format == nullptr ? "" : view_.format)) {
      if (code == ':') in_name = !in_name;
      if (code == 'O' && !in_name) return true;
    }
    return false;
  }

  Py_buffer view_{};
};

void CheckSizes(std::size_t source_bytes, std::size_t target_bytes) {
  if (source_bytes == target_bytes) return;
  throw ConfigError("a copy needs equal sizes, but the source has " + std::to_string(source_bytes) +
                    " bytes and the target " + std::to_string(target_bytes));
}

void CopyOnDevice(const BufferPin& target, const BufferPin& source,
                  const std::shared_ptr<GpuStream>& stream) {
  CheckSizes(source.nbytes(), target.nbytes());
  const WithoutGil released;
  const Hold target_hold = target.UseOn(stream);
  const Hold source_hold = source.UseOn(stream);
  if (target.address() == source.address()) return;
  stream->Copy(target.address(), source.address(), source.nbytes());
}

void CopyFrom(py::handle self, py::handle source, py::handle stream_or_none) {
  const BufferPin buffer(self);
  const auto stream = buffer.memory().StreamFor(stream_or_none);
  if (BufferBox::Holds(source)) return CopyOnDevice(buffer, BufferPin(source), stream);
  const HostBytes host(source, PyBUF_SIMPLE);
  CheckSizes(host.nbytes(), buffer.nbytes());
  const WithoutGil released;
  const Hold hold = buffer.UseOn(stream);
  CopyToDevice(stream, buffer.address(), host.data(), host.nbytes());
}

void CopyTo(py::handle self, py::handle target, py::handle stream_or_none) {
  const BufferPin buffer(self);
  const auto stream = buffer.memory().StreamFor(stream_or_none);
  if (BufferBox::Holds(target)) return CopyOnDevice(BufferPin(target), buffer, stream);
  const HostBytes host(target, PyBUF_WRITABLE);
  CheckSizes(buffer.nbytes(), host.nbytes());
  const WithoutGil released;
  const Hold hold = buffer.UseOn(stream);
  CopyToHost(stream, host.data(), buffer.address(), host.nbytes());
}

void Fill(py::handle self, py::handle byte, py::handle stream_or_none) {
  const Py_ssize_t value = ToInteger(byte);
  if (value < 0 || value > 255) {
    throw ConfigError("a byte is 0 to 255, not " + std::string(py::repr(byte)));
  }
  const BufferPin buffer(self);
  const auto stream = buffer.memory().StreamFor(stream_or_none);
  const WithoutGil released;
  const Hold hold = buffer.UseOn(stream);
  stream->Fill(buffer.address(), static_cast<unsigned char>(value), buffer.nbytes());
}

void RecordStream(py::handle self, py::handle stream_or_none) {
  const BufferPin buffer(self);
  const auto stream = buffer.memory().StreamFor(stream_or_none);
  const WithoutGil released;
  // A library's work may reach it from a peer, although our own copies and fills do not.
  buffer.memory().allocator->RecordStream(buffer.chunk(), stream);
  WakeForProgram(*buffer.memory().allocator, buffer.chunk());
}

void FreeBuffer(py::handle self) {
  Buffer& buffer = BufferBox::Of(self);
  std::unique_lock lock(buffer.lock);
  if (std::exchange(buffer.freed, true) || buffer.pins > 0) return;
  lock.unlock();
  buffer.ReturnChunk();
}

py::object View(py::handle self, py::handle dtype, py::handle shape) {
  return py::module_::import("gpustream.interop.views").attr("BufferView")(self, dtype, shape);
}

py::object ViewOfBytes(py::handle self) { return View(self, py::str("uint8"), py::none()); }

py::object ArrayInterface(py::handle self) {
  const py::object view = ViewOfBytes(self);
  py::object interface = view.attr("__cuda_array_interface__");
  // The protocol's consumers keep the Buffer itself, and give no other sign that they are done.
  Buffer& buffer = BufferBox::Of(self);
  const std::lock_guard lock(buffer.lock);
  if (!std::exchange(buffer.pinned_for_good, true)) ++buffer.pins;
  return interface;
}

py::object Dlpack(py::handle self, py::handle stream, py::handle max_version, py::handle dl_device,
                  py::handle copy) {
  using namespace py::literals;
  return ViewOfBytes(self).attr("__dlpack__")("stream"_a = stream, "max_version"_a = max_version,
                                              "dl_device"_a = dl_device, "copy"_a = copy);
}

py::object DlpackDevice(py::handle self) { return ViewOfBytes(self).attr("__dlpack_device__")(); }

py::int_ BufferPointer(py::handle self) {
  Buffer& buffer = BufferBox::Of(self);
  if (IsFreed(buffer)) ThrowFreed();
  return buffer.allocation.address;
}

py::int_ BufferSize(py::handle self) { return BufferBox::Of(self).nbytes; }

py::str Describe(py::handle self) {
  Buffer& buffer = BufferBox::Of(self);
  return py::str(IsFreed(buffer) ? "<Buffer of {} bytes, freed>" : "<Buffer of {} bytes at {:#x}>")
      .format(buffer.nbytes, buffer.allocation.address);
}

}  // namespace

void Buffer::EndLoan() const noexcept {
  Context& gpu = MemoryBox::Of(memory).gpu();
  const std::optional<Loan> loan = Loans::Get().Take(gpu.driver(), allocation.address);
  if (!loan || !find_current_stream || IsDeferredRunningHere() || IsExiting()) return;
  const py::error_scope error_in_flight;
  CleanUp([&] {
    const py::object current = find_current_stream(gpu.ordinal());
    auto* handle = static_cast<CUstream>(PyLong_AsVoidPtr(py::getattr(current, "ptr").ptr()));
    if (handle == array_stream) return;
    if (const std::shared_ptr<GpuStream> reader = FindBusyStream(gpu, handle)) {
      const BrieflyWithoutGil released;
      loan->allocator->RecordStream(loan->chunk, reader);
    }
  });
}

BufferPin::BufferPin(py::handle buffer) : object_(py::reinterpret_borrow<py::object>(buffer)) {
  Buffer& pinned = BufferBox::Of(buffer);
  const std::lock_guard lock(pinned.lock);
  if (pinned.freed) ThrowFreed();
  ++pinned.pins;
}

BufferPin::BufferPin(const BufferPin& other) noexcept : object_(other.object_) {
  const std::lock_guard lock(buffer().lock);
  ++buffer().pins;
}

BufferPin::~BufferPin() {
  if (InForkedChild()) return;
  std::unique_lock lock(buffer().lock);
  if (--buffer().pins > 0 || !buffer().freed) return;
  lock.unlock();
  buffer().ReturnChunk();
}

void BufferPin::RecordStream(const std::shared_ptr<GpuStream>& stream) const {
  if (&stream->context()->primary() != &memory().gpu()) {
    throw ConfigError(
        "a buffer can be used only on streams of its own GPU; between GPUs, copy through "
        "allocate_host() memory");
  }
  memory().allocator->RecordStream(chunk(), stream);
}

Hold BufferPin::UseOn(const std::shared_ptr<GpuStream>& stream) const {
  RecordStream(stream);
  return chunk()->swappable ? memory().allocator->Wake() : Hold();
}

void BufferPin::Lend() const {
  if (buffer().lent || nbytes() == 0) return;
  // Two threads may both get here, and the second changes nothing.
  Loans::Get().Add(address(), {memory().allocator, chunk(), nbytes(), &memory().gpu()});
  buffer().lent = true;
}

void BindBuffer(py::module_& module) {
  AddType<Buffer>(
      module,
      {.name = "gpustream.Buffer",
       .doc = "Device memory under a virtual device's cap. It is not zeroed. `stream=None` means "
              "the device's stream.",
       .methods =
           {Method<FreeBuffer>("free($self)\n--\n\n"
                               "Give the memory back once its views and exports are gone. Queued "
                               "work is safe, and a second call does nothing."),
            Method<Fill>("fill($self, byte, stream=None)\n--\n\n"
                         "Enqueue setting every byte."),
            Method<CopyFrom>("copy_from($self, source, stream=None)\n--\n\n"
                             "Copy from a Buffer or host memory of equal size. With "
                             "pageable memory it finishes first; otherwise it enqueues."),
            Method<CopyTo>("copy_to($self, target, stream=None)\n--\n\n"
                           "Copy to a Buffer or host memory of equal size. With pageable "
                           "memory it finishes first; otherwise it enqueues."),
            Method<RecordStream>("record_stream($self, stream)\n--\n\n"
                                 "Once freed, keep the memory until `stream` has done the "
                                 "work queued by then. Copies and fills do this already."),
            Method<View>("view($self, dtype, shape=None)\n--\n\n"
                         "The buffer, or as much of its start as `shape` needs, as a typed "
                         "array for other libraries to take without a copy. One extent may be -1."),
            Method<Dlpack>(
                "__dlpack__($self, *, stream=None, max_version=None, dl_device=None, "
                "copy=None)\n--\n\n"
                "Export as bytes. `stream` waits for the buffer's work, and is recorded."),
            Method<DlpackDevice>("__dlpack_device__($self)\n--\n\n"
                                 "(2, the GPU's ordinal): DLPack's name for a CUDA device.")},
       .properties = {Property<BufferPointer>("ptr", "The device address; 0 for an empty buffer."),
                      Property<BufferSize>("nbytes", "The size in bytes, as asked for."),
                      Property<ArrayInterface>("__cuda_array_interface__",
                                               "Version 3, as bytes. Once it is read, the memory "
                                               "stays until the Buffer is collected.")},
       .slots = {UnarySlot<Describe>(Py_tp_repr)}});
}

}  // namespace gpustream::bindings
