// A Buffer on its way to another library. Types and shapes are gpustream.interop.views' business.
#include <pybind11/stl.h>

#include <bit>
#include <cstdint>
#include <vector>

#include "bindings/objects.hpp"
#include "interop/dlpack.hpp"

namespace gpustream::bindings {
namespace {

using PinBox = Box<BufferPin>;
using Streams = std::vector<std::shared_ptr<GpuStream>>;

// Makes `consumer` wait for the streams that may have work on a buffer.
void Follow(GpuStream& consumer, const Streams& producers) {
  for (const auto& producer : producers) {
    if (producer->handle() != consumer.handle()) consumer.Wait(*producer);
  }
}

// The buffer's own stream comes first. It takes the heap's lock, so release the GIL.
Streams Producers(const BufferPin& buffer) {
  return buffer.memory().allocator->StreamsOf(buffer.chunk());
}

py::int_ PinPointer(py::handle self) { return PinBox::Of(self).address(); }

py::int_ PinSize(py::handle self) { return PinBox::Of(self).nbytes(); }

py::int_ Gpu(py::handle self) { return PinBox::Of(self).memory().gpu().ordinal(); }

py::object Gather(py::handle self) {
  const BufferPin& buffer = PinBox::Of(self);
  buffer.Lend();
  CUstream handle = nullptr;
  {
    const WithoutGil released;
    WakeForProgram(*buffer.memory().allocator, buffer.chunk());
    if (const Streams producers = Producers(buffer); !producers.empty()) {
      Follow(*producers.front(), producers);
      producers.front()->MarkLent();
      handle = producers.front()->handle();
    }
  }
  if (handle == nullptr) return py::none();
  return py::int_(reinterpret_cast<std::uintptr_t>(handle));
}

void RecordPinStream(py::handle self, py::handle stream) {
  const BufferPin& buffer = PinBox::Of(self);
  const std::shared_ptr<GpuStream> user = buffer.memory().StreamFor(stream);
  const WithoutGil released;
  buffer.RecordStream(user);
  WakeForProgram(*buffer.memory().allocator, buffer.chunk());
}

void HandTo(py::handle self, py::handle stream) {
  const BufferPin& buffer = PinBox::Of(self);
  const std::shared_ptr<GpuStream> consumer = buffer.memory().StreamFor(stream);
  const WithoutGil released;
  const Streams producers = Producers(buffer);
  buffer.RecordStream(consumer);
  Follow(*consumer, producers);
}

bool HoldsGil() noexcept {
  const PyThreadState* mine = PyGILState_GetThisThreadState();
  return mine != nullptr && mine == py::detail::get_thread_state_unchecked();
}

// What a consumer owns. It may delete it in any thread, without the GIL.
template <typename Managed>
struct Export {
  Managed managed;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;
  py::object pin;

  static void Delete(Managed* managed) {
    const std::unique_ptr<Export> exported(static_cast<Export*>(managed->owner));
    if (IsExiting() || !HoldsGil()) Defer([pin = exported->pin.release()] { pin.dec_ref(); });
  }

  // A consumer renames the capsule when it takes over.
  static void DeleteIfUnused(PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::kCapsuleName) == 0) return;
    Delete(static_cast<Managed*>(PyCapsule_GetPointer(capsule, Managed::kCapsuleName)));
  }
};

template <typename Managed>
py::object Encapsulate(py::handle pin, dlpack::Tensor tensor, py::handle shape) {
  auto exported = std::make_unique<Export<Managed>>();
  exported->shape = shape.cast<std::vector<std::int64_t>>();
  exported->strides.assign(exported->shape.size(), 1);
  for (std::size_t i = exported->shape.size(); i > 1; --i) {
    exported->strides[i - 2] = exported->strides[i - 1] * exported->shape[i - 1];
  }
  RunDeferred();  // or earlier exports would pile up while the main thread is busy
  exported->pin = py::reinterpret_borrow<py::object>(pin);
  tensor.dimensions = static_cast<std::int32_t>(exported->shape.size());
  tensor.shape = exported->shape.data();
  tensor.strides = exported->strides.data();
  exported->managed.tensor = tensor;
  exported->managed.owner = exported.get();
  exported->managed.deleter = Export<Managed>::Delete;
  PyObject* capsule =
      PyCapsule_New(&exported->managed, Managed::kCapsuleName, Export<Managed>::DeleteIfUnused);
  if (capsule == nullptr) throw py::error_already_set();
  static_cast<void>(exported.release());
  return py::reinterpret_steal<py::object>(capsule);
}

py::object ToDlpack(py::handle self, py::handle type_code, py::handle type_bits, py::handle shape,
                    py::handle versioned) {
  const BufferPin& buffer = PinBox::Of(self);
  buffer.Lend();
  if (buffer.chunk()->swappable) {
    const WithoutGil released;
    WakeForProgram(*buffer.memory().allocator, buffer.chunk());
  }
  const dlpack::Tensor tensor{.data = std::bit_cast<void*>(buffer.address()),
                              .device_id = buffer.memory().gpu().ordinal(),
                              .type_code = type_code.cast<std::uint8_t>(),
                              .type_bits = type_bits.cast<std::uint8_t>()};
  if (versioned.cast<bool>()) return Encapsulate<dlpack::Versioned>(self, tensor, shape);
  return Encapsulate<dlpack::Unversioned>(self, tensor, shape);
}

py::object MakePin(const py::object& buffer) {
  if (!BufferBox::Holds(buffer)) ThrowWrongType("a Buffer", buffer);
  return PinBox::Make(BufferPin(buffer));
}

}  // namespace

void BindPin(py::module_& module) {
  AddType<BufferPin>(
      module,
      {.name = "gpustream._core.Pin",
       .doc = "Keeps a Buffer's memory in place.",
       .methods = {Method<Gather>("gather($self)\n--\n\n"
                                  "The handle of one stream that follows all work on the memory."),
                   Method<RecordPinStream>("record_stream($self, stream)\n--\n\n"),
                   Method<HandTo>("hand_to($self, stream)\n--\n\n"
                                  "Make `stream` follow all work on the memory, and record it."),
                   Method<ToDlpack>(
                       "to_dlpack($self, type_code, type_bits, shape, versioned)\n--\n\n")},
       .properties = {Property<PinPointer>("ptr", nullptr), Property<PinSize>("nbytes", nullptr),
                      Property<Gpu>("gpu", nullptr)}});
  module.def("pin", MakePin, py::arg("buffer"));
}

}  // namespace gpustream::bindings
