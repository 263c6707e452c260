// What the live checks need beyond the public API: kernels, and parts of a buffer.
#include <pybind11/stl.h>

#include "bindings/objects.hpp"
#include "kernels/kernels.hpp"
#include "memory/copy.hpp"

namespace gpustream::bindings {
namespace {

CUdeviceptr AddressIn(const BufferPin& buffer, std::size_t offset, std::size_t nbytes) {
  if (offset > buffer.nbytes() || nbytes > buffer.nbytes() - offset) {
    throw ConfigError("the range lies outside the buffer");
  }
  return buffer.address() + offset;
}

void WriteAt(py::handle buffer_object, std::size_t offset, const std::string& data) {
  const BufferPin buffer(buffer_object);
  const CUdeviceptr address = AddressIn(buffer, offset, data.size());
  const std::shared_ptr<GpuStream> stream = buffer.memory().stream;
  const WithoutGil released;
  CopyToDevice(stream, address, data.data(), data.size());
}

py::bytes ReadAt(py::handle buffer_object, std::size_t offset, std::size_t nbytes) {
  const BufferPin buffer(buffer_object);
  const CUdeviceptr address = AddressIn(buffer, offset, nbytes);
  const std::shared_ptr<GpuStream> stream = buffer.memory().stream;
  std::string data(nbytes, '\0');
  {
    const WithoutGil released;
    CopyToHost(stream, data.data(), address, nbytes);
  }
  return data;
}

void Spin(const Kernels& kernels, py::handle stream_object, std::int64_t microseconds) {
  const std::shared_ptr<GpuStream> stream = ToOwnStream(stream_object);
  const WithoutGil released;
  kernels.Spin(*stream, 1, std::chrono::microseconds(microseconds));
}

void RecordSmIds(const Kernels& kernels, py::handle stream_object, py::handle buffer_object) {
  const std::shared_ptr<GpuStream> stream = ToOwnStream(stream_object);
  const BufferPin buffer(buffer_object);
  const WithoutGil released;
  const Hold hold = buffer.UseOn(stream);
  kernels.RecordSmIds(*stream, buffer.address(), buffer.nbytes() / sizeof(std::uint32_t));
}

}  // namespace

void BindProbe(py::module_& module) {
  using namespace py::literals;
  py::class_<Kernels>(module, "Kernels")
      .def_property_readonly("groups_per_sm", &Kernels::groups_per_sm)
      .def("spin", Spin, "stream"_a, "microseconds"_a)
      .def("record_sm_ids", RecordSmIds, "stream"_a, "buffer"_a);
  module.def(
      "load_kernels",
      [](std::shared_ptr<Context> context) {
        return std::make_unique<Kernels>(std::move(context));
      },
      "context"_a, py::call_guard<WithoutGil>());
  module.def("write_at", WriteAt, "buffer"_a, "offset"_a, "data"_a);
  module.def("read_at", ReadAt, "buffer"_a, "offset"_a, "nbytes"_a);
}

}  // namespace gpustream::bindings
