// What can be asked about an address.
#include "sim/api/api.hpp"

namespace gpustream::sim {

CUresult PointerGetAttribute_v4000(void* answer, CUpointer_attribute attribute,
                                   CUdeviceptr address) {
  const auto found = TheHost().memory.Overlapping({address, 1});
  // Clients ask in order to tell pageable memory from CUDA's, so this is no violation.
  if (found.empty()) return CUDA_ERROR_INVALID_VALUE;
  const Mapping& mapping = found.front()->second;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      Deref(static_cast<unsigned*>(answer)) =
          mapping.kind == Mapping::Kind::kPinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      Deref(static_cast<int*>(answer)) =
          mapping.owner ? mapping.owner->gpu->ordinal : mapping.physical->gpu.ordinal;
      return CUDA_SUCCESS;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      Deref(static_cast<CUdeviceptr*>(answer)) = address;
      return CUDA_SUCCESS;
    default:
      return CUDA_ERROR_NOT_SUPPORTED;
  }
}

}  // namespace gpustream::sim
