#pragma once

#include <memory>

#include "bindings/objects.hpp"
#include "stream/pacer.hpp"

namespace gpustream::bindings {

using PacerBox = Box<Closable<Pacer>>;

inline Borrowed<Pacer> BorrowPacer(py::handle pacer) {
  if (!PacerBox::Holds(pacer)) ThrowWrongType("a Pacer", pacer);
  return {PacerBox::Of(pacer), "the pacer is closed"};
}

inline std::shared_ptr<Pacer> ToPacer(py::handle pacer) { return BorrowPacer(pacer).Share(); }

void BindPacer(py::module_& module);

}  // namespace gpustream::bindings
