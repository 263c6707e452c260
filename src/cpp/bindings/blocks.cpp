// The core's part of a use() block.
//
// Python may raise KeyboardInterrupt between any two of its instructions, the first of a method
// included. So `__enter__` and `__exit__` are here, and run the steps that undo a block themselves.
#include <optional>
#include <thread>

#include "bindings/objects.hpp"
#include "interop/torch_pools.hpp"

namespace gpustream::bindings {
namespace {

using Failure = std::optional<py::error_already_set>;

// The result, or null with the first failure kept.
py::object TryCall(py::handle function, py::handle arguments, Failure& failure) {
  PyObject* result = nullptr;
  try {
    result = PyObject_Call(function.ptr(), arguments.ptr(), nullptr);
  } catch (const abi::__forced_unwind&) {
    ParkThread();
  }
  if (result == nullptr) {
    py::error_already_set error;
    if (!failure) failure = std::move(error);
  }
  return py::reinterpret_steal<py::object>(result);
}

// For a call that may be repeated. A signal's exception may have cut the first try short.
py::object TryTwice(py::handle function, py::handle arguments, Failure& failure) {
  py::object result = TryCall(function, arguments, failure);
  return result ? result : TryCall(function, arguments, failure);
}

// `steps` is a list of functions with their arguments. It runs the last first, whichever fails.
void RunSteps(py::handle steps, Failure& failure) {
  const auto list = py::reinterpret_borrow<py::list>(steps);
  while (!list.empty()) {
    const auto last = static_cast<Py_ssize_t>(list.size()) - 1;
    const py::tuple step = list[last];
    PyList_SetSlice(list.ptr(), last, last + 1, nullptr);
    TryTwice(step[0], step[1], failure);
  }
}

struct Names {
  static const Names& Get() {
    static const Names& names = *new Names;  // outlives the interpreter
    return names;
  }

  static py::str Intern(const char* name) {
    return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
  }

  py::str begin = Intern("_begin");
  py::str find = Intern("_find_block");
  py::str finish = Intern("_finish");
  py::str steps = Intern("steps");
};

PyObject* EnterBlock(PyObject* /*module*/, PyObject* self) noexcept {
  return CallFromPython([&] {
    Failure failure;
    const py::list steps;
    py::object stream =
        TryCall(py::getattr(self, Names::Get().begin), py::make_tuple(steps), failure);
    // Python 3.14 looks for signals after this returns and before the `with` has begun, so a signal
    // that has come by now is dealt with here.
    if (stream && PyErr_CheckSignals() == 0) return stream;
    if (!failure) failure.emplace();
    RunSteps(steps, failure);
    throw std::move(*failure);
  });
}

PyObject* LeaveBlock(PyObject* /*module*/, PyObject* const* args, Py_ssize_t count) noexcept {
  if (InForkedChild()) Py_RETURN_NONE;  // which has forgotten its parent's blocks
  return CallFromPython([&] {
    if (count != 4) throw py::type_error("__exit__() takes a type, an error and a traceback");
    const Names& names = Names::Get();
    const py::handle self = args[0];
    py::handle error = args[2];
    Failure failure;
    const py::object block =
        TryTwice(py::getattr(self, names.find), py::make_tuple(error), failure);
    if (block && !block.is_none()) {
      // While it waits for its work, the block still keeps other threads from that work's memory.
      if (failure) error = failure->value();
      TryCall(py::getattr(self, names.finish), py::make_tuple(block, error), failure);
      RunSteps(py::getattr(block, names.steps), failure);
    }
    if (failure) throw std::move(*failure);
  });
}

void UndoBlock(py::handle steps) {
  Failure failure;
  RunSteps(steps, failure);
  if (failure) throw std::move(*failure);
}

// It keeps the block's stream alive after `close()` too, as another thread may still mark it.
struct BlockHandle {
  std::shared_ptr<GpuStream> stream;
  std::unique_ptr<OpenBlock> open;
  std::thread::id thread = std::this_thread::get_id();

  ~BlockHandle() {
    // Its own thread may still look at it.
    if (thread != std::this_thread::get_id()) std::ignore = open.release();
    open.reset();
    Drop(stream);
  }
};

using BlockBox = Box<BlockHandle>;

CUstream ToHandle(py::handle number) {
  return static_cast<CUstream>(PyLong_AsVoidPtr(number.ptr()));
}

// The default stream is out of use, with an error of its own, while a blocking stream captures.
CUresult AskIfCapturing(const Context& gpu, CUstream handle, bool& is_capturing) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = gpu.driver().StreamIsCapturing.Try(handle, &status);
  if (result != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) gpu.driver().StreamIsCapturing.Check(result);
  is_capturing = result == CUDA_SUCCESS && status != CU_STREAM_CAPTURE_STATUS_NONE;
  return result;
}

void CloseBlock(py::handle self) {
  if (auto open = std::move(BlockBox::Of(self).open);
      open && (open->is_swappable || open->holds_others())) {
    const BrieflyWithoutGil released;
    if (open->is_swappable)
      CleanUp([&] { TorchPools::Get().KeepSharedWorkspaces(*open->route.device); });
    open->LetOthersGo();
  }
  RunDeferred();  // the warning about escapes, if no other thread has got to it
}

void SetSwappable(py::handle self, py::handle is_swappable) {
  if (const auto& open = BlockBox::Of(self).open) open->is_swappable = is_swappable.cast<bool>();
}

py::bool_ IsHandleCapturing(py::handle self, py::handle handle) {
  const Context& gpu = *BlockBox::Of(self).stream->context();
  const ContextScope scope(gpu);
  bool is_capturing = false;
  AskIfCapturing(gpu, ToHandle(handle), is_capturing);
  return is_capturing;
}

py::object MarkEnd(py::handle self, py::handle number) {
  Context& gpu = *BlockBox::Of(self).stream->context();
  CUstream handle = ToHandle(number);
  {
    // An idle stream keeps the GIL: getting it back can take a whole switch interval.
    const ContextScope scope(gpu);
    bool is_capturing = false;
    if (AskIfCapturing(gpu, handle, is_capturing) != CUDA_SUCCESS || is_capturing ||
        gpu.driver().StreamQuery.IsReady(handle)) {
      return py::none();
    }
  }
  return RecordNewEvent(*GpuStream::FromHandle(gpu, handle));
}

void MakeWait(py::handle self, py::handle handle, py::handle event_object) {
  const auto stream =
      GpuStream::FromHandle(*BlockBox::Of(self).stream->context(), ToHandle(handle));
  const Borrowed event = BorrowEvent(event_object);
  const BrieflyWithoutGil released;
  if (!stream->IsCapturing()) stream->Wait(*event);
}

// A method that is written in C binds to no instance unless it is wrapped like this.
py::object AsMethod(PyMethodDef& definition) {
  const auto function = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

}  // namespace

py::object MakeBlockHandle(std::unique_ptr<OpenBlock> open) {
  std::shared_ptr<GpuStream> stream = open->route.stream;
  return BlockBox::Make(std::move(stream), std::move(open));
}

void BindBlocks(py::module_& module) {
  static PyMethodDef enter{"__enter__", EnterBlock, METH_O, nullptr};
  static PyMethodDef leave{"__exit__",
                           reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(LeaveBlock)),
                           METH_FASTCALL, nullptr};
  Names::Get();
  module.attr("enter_block") = AsMethod(enter);
  module.attr("leave_block") = AsMethod(leave);
  module.def("undo_block", UndoBlock, py::arg("steps"));
  AddType<BlockHandle>(
      module,
      {.name = "gpustream._core.BlockHandle",
       .doc = "An open use() block. Its methods take the handle of any stream of its GPU.",
       .methods = {Method<CloseBlock>("close($self)\n--\n\n"),
                   Method<SetSwappable>("set_swappable($self, is_swappable)\n--\n\n"),
                   Method<IsHandleCapturing>("is_capturing($self, handle)\n--\n\n"),
                   Method<MarkEnd>("mark($self, handle)\n--\n\n"
                                   "An event after the stream's work. None if it has none, or is "
                                   "capturing."),
                   Method<MakeWait>("make_wait($self, handle, event)\n--\n\n"
                                    "The stream waits for the event, unless it is capturing.")}});
}

}  // namespace gpustream::bindings
