// Pitched memory, managed memory and arrays, which are all plain allocations here. So the host
// cannot touch managed memory, and nothing can be copied to an array.
#include <algorithm>

#include "memory.hpp"

namespace standin {
namespace {

struct Array {
  CUdeviceptr address = 0;  // zero if the program is to map its memory
  size_t bytes = 0;
};

size_t ChannelBytes(CUarray_format format) {
  switch (format) {
    case CU_AD_FORMAT_UNSIGNED_INT8:
    case CU_AD_FORMAT_SIGNED_INT8:
      return 1;
    case CU_AD_FORMAT_UNSIGNED_INT16:
    case CU_AD_FORMAT_SIGNED_INT16:
    case CU_AD_FORMAT_HALF:
      return 2;
    default:
      return 4;
  }
}

template <typename Handle>
CUresult CreateArray(Handle* handle, const CUDA_ARRAY3D_DESCRIPTOR& shape, unsigned levels) {
  if (shape.Width == 0 || shape.NumChannels == 0) return CUDA_ERROR_INVALID_VALUE;
  const bool has_layers = (shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP)) != 0;
  Array array;
  for (unsigned level = 0; level < std::clamp(levels, 1U, 32U); ++level) {
    const auto at_level = [&](size_t length) { return std::max<size_t>(length >> level, 1); };
    array.bytes += at_level(shape.Width) * at_level(shape.Height) *
                   (has_layers ? shape.Depth : at_level(shape.Depth)) * shape.NumChannels *
                   ChannelBytes(shape.Format);
  }
  if ((shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING)) == 0) {
    if (const CUresult result = cuMemAlloc(&array.address, array.bytes)) return result;
  }
  *handle = reinterpret_cast<Handle>(new Array(array));
  return CUDA_SUCCESS;
}

CUresult DestroyArray(void* handle) {
  const CUdeviceptr address = static_cast<Array*>(handle)->address;
  delete static_cast<Array*>(handle);
  return cuMemFree(address);
}

CUresult Requirements(CUDA_ARRAY_MEMORY_REQUIREMENTS* requirements, const void* handle) {
  constexpr size_t kTileBytes = 64 << 10;
  const Array& array = *static_cast<const Array*>(handle);
  if (array.address != 0) return CUDA_ERROR_INVALID_VALUE;
  *requirements = {RoundUp(array.bytes, kTileBytes), kTileBytes, {}};
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace standin

extern "C" {

CUresult cuMemAllocPitch(CUdeviceptr* address, size_t* pitch, size_t row_bytes, size_t rows,
                         unsigned element_bytes) {
  if (element_bytes != 4 && element_bytes != 8 && element_bytes != 16) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  *pitch = standin::RoundUp(row_bytes, 512);
  return cuMemAlloc(address, *pitch * rows);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned flags) {
  if (flags != CU_MEM_ATTACH_GLOBAL && flags != CU_MEM_ATTACH_HOST) return CUDA_ERROR_INVALID_VALUE;
  return cuMemAlloc(address, bytes);
}

CUresult cuArrayCreate(CUarray* array, const CUDA_ARRAY_DESCRIPTOR* shape) {
  return standin::CreateArray(
      array, {shape->Width, shape->Height, 0, shape->Format, shape->NumChannels, 0}, 1);
}

CUresult cuArray3DCreate(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape) {
  return standin::CreateArray(array, *shape, 1);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape,
                                unsigned levels) {
  return standin::CreateArray(array, *shape, levels);
}

CUresult cuArrayDestroy(CUarray array) { return standin::DestroyArray(array); }

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array) { return standin::DestroyArray(array); }

CUresult cuArrayGetMemoryRequirements(CUDA_ARRAY_MEMORY_REQUIREMENTS* requirements, CUarray array,
                                      CUdevice /*device*/) {
  return standin::Requirements(requirements, array);
}

CUresult cuMipmappedArrayGetMemoryRequirements(CUDA_ARRAY_MEMORY_REQUIREMENTS* requirements,
                                               CUmipmappedArray array, CUdevice /*device*/) {
  return standin::Requirements(requirements, array);
}
}
