#include "interop/torch_callbacks.hpp"

#include "interop/observer.hpp"
#include "interop/torch_memory.hpp"
#include "interop/torch_pools.hpp"

using namespace gpustream;

void* gpustream_torch_allocate(std::size_t nbytes, int gpu, CUstream stream) {
  if (nbytes == 0) return nullptr;
  try {
    return AllocateTensor(Routes::Get().OfAnyone(TorchDriver(), gpu, stream), nbytes);
  } catch (const OutOfMemoryError& error) {
    RefuseTorch(error);
  }
}

void* gpustream_torch_allocate_segment(std::size_t nbytes, int gpu, CUstream stream) {
  if (nbytes == 0) return nullptr;
  try {
    const Route route = Routes::Get().OfAnyone(TorchDriver(), gpu, stream);
    return TorchPools::Get().AddSegment(route, nbytes, Purpose::kSegment, true);
  } catch (const OutOfMemoryError& error) {
    NoteRefusal(error);
    return nullptr;
  }
}

void gpustream_torch_free(void* pointer, std::size_t /*nbytes*/, int /*gpu*/,
                          CUstream /*stream*/) noexcept {
  if (!FreeTensor(pointer)) TorchPools::Get().FreeSegment(pointer);
}

void gpustream_torch_record_stream(void* pointer, CUstream stream) {
  RecordTensor(pointer, stream);
}

void gpustream_torch_empty_cache() {
  if (const Driver* driver = TorchDriverIfLoaded()) {
    CallWithoutGil([&] { Routes::Get().TrimUncapped(*driver); });
  }
}
