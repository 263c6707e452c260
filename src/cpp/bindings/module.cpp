#include "bindings/module.hpp"

PYBIND11_MODULE(_core, module) {
  using namespace gpustream::bindings;
  BindGil(module);
  BindErrors();
  BindDriver(module);
  BindEvent(module);
  BindStream(module);
  BindStreamSet(module);
  BindHostBuffer(module);
  BindBuffer(module);
  BindMemory(module);
  BindProbe(module);
  BindInterop(module);
  BindBench(module);
  BindHost(module);
}
