// cuGetProcAddress, which hands out the functions that this library exports.
#include <string_view>

#include "generated.hpp"
#include "simulator.hpp"

namespace standin {
namespace {

// Leaves `function` alone if cudaTypedefs.h has no such name.
void ChooseForm(std::string_view name, int version, bool per_thread, void** function) {
  const Form* chosen = nullptr;
  for (const Form* form = kForms; form->name != nullptr; ++form) {
    if (form->name != name) continue;
    if (form->version <= version && (per_thread || !form->per_thread)) chosen = form;
    *function = chosen != nullptr ? chosen->function : nullptr;
  }
}

}  // namespace
}  // namespace standin

#undef cuGetProcAddress

extern "C" {

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  using namespace standin;
  // The simulator checks the arguments, and knows which names a test has hidden.
  auto outcome = CU_GET_PROC_ADDRESS_SUCCESS;
  if (status == nullptr) status = &outcome;
  const CUresult result = LookUpSimulated(name, function, version, flags, status);
  if (result != CUDA_SUCCESS || *status == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND) return result;
  // NVIDIA's runtime has private entry points too.
  if (name == std::string_view("standin_report_missing")) {
    *function = reinterpret_cast<void*>(&ReportMissing);
  }
  ChooseForm(name, version, flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM, function);
  *status = *function != nullptr ? CU_GET_PROC_ADDRESS_SUCCESS
                                 : CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  return cuGetProcAddress_v2(name, function, version, flags, nullptr);
}
}
