"""Work that another library queues, of which the allocator is told nothing."""

import ctypes

from support import call_driver


def fill_unrecorded(runtime, address, byte, stream, gpu):
    """Queues a fill of eight bytes."""
    context = ctypes.c_void_p()
    call_driver(runtime, "cuDevicePrimaryCtxRetain", 7000, ctypes.byref(context), gpu)
    call_driver(runtime, "cuCtxPushCurrent", 4000, context)
    target, size = ctypes.c_uint64(address), ctypes.c_size_t(8)
    call_driver(
        runtime, "cuMemsetD8Async", 3020, target, byte, size, ctypes.c_void_p(stream.handle)
    )
    call_driver(runtime, "cuCtxPopCurrent", 4000, ctypes.byref(context))
    call_driver(runtime, "cuDevicePrimaryCtxRelease", 11000, gpu)
