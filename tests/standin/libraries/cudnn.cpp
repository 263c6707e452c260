// cuDNN: its graph API as a store of attributes. Every operation has two engines, of which the
// first may want a workspace, so that a library's choice between them can be tested.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <vector>

#include "library_handle.hpp"

namespace standin {
namespace {

// From cudnnBackendAttributeName_t and cudnnBackendAttributeType_t.
constexpr int kHeuristicResults = 202;
constexpr int kConfigEngine = 300;
constexpr int kConfigWorkspaceBytes = 303;
constexpr int kPlanConfig = 401;
constexpr int kPlanWorkspaceBytes = 402;
constexpr int kGraphEngineCount = 802;
constexpr int kPackWorkspace = 1003;
constexpr int kInt64Type = 3;
constexpr int kDescriptorType = 15;

std::atomic<std::int64_t> first_engines_workspace_bytes = 0;

std::int64_t ElementBytes(int type) {
  static const auto& sizes = *new std::map<int, std::int64_t>{
      {0, 8} /* handle */,  {2, 1} /* boolean */, {kInt64Type, 8},    {5, 8} /* double */,
      {6, 8} /* pointer */, {kDescriptorType, 8}, {24, 1} /* char */, {26, 16} /* fraction */};
  const auto found = sizes.find(type);
  return found != sizes.end() ? found->second : 4;
}

struct Descriptor {
  std::map<int, std::vector<char>> attributes;
  bool is_first_engine = false;

  // Writes up to `room` values, and returns how many there are.
  std::int64_t Read(int name, int type, std::int64_t room, void* values) const {
    if (values == nullptr) room = 0;
    if (name == kHeuristicResults) {
      if (room > 0) static_cast<Descriptor**>(values)[0]->is_first_engine = true;
      return room == 1 ? 1 : 2;
    }
    if (name == kConfigEngine) return 1;
    if (const auto set = attributes.find(name);
        set != attributes.end() && type != kDescriptorType) {
      const auto bytes = static_cast<std::int64_t>(set->second.size());
      std::copy_n(set->second.data(), std::min(bytes, room * ElementBytes(type)),
                  static_cast<char*>(values));
      return bytes / ElementBytes(type);
    }
    if (type != kInt64Type || room != 1) return 0;
    *static_cast<std::int64_t*>(values) = Number(name);
    return 1;
  }

  std::int64_t Number(int name) const {
    if (name == kGraphEngineCount) return 1;
    const bool is_workspace = name == kConfigWorkspaceBytes || name == kPlanWorkspaceBytes;
    return is_workspace && is_first_engine ? first_engines_workspace_bytes.load() : 0;
  }
};

}  // namespace
}  // namespace standin

using standin::Descriptor;
using standin::LibraryHandle;
using standin::Store;

extern "C" {

// The release that this PyTorch was built for, which build.py reads from its requirements.
extern const int standin_cudnn_version;

long long standin_exchange_cudnn_workspace(long long bytes) {
  return standin::first_engines_workspace_bytes.exchange(bytes);
}

size_t cudnnGetVersion() { return standin_cudnn_version; }
size_t cudnnGetCudartVersion() { return CUDA_VERSION; }

int cudnnGetProperty(int part, int* value) {
  const int version = standin_cudnn_version;
  const int parts[] = {version / 10000, version / 100 % 100, version % 100};
  return Store(value, parts[part]);
}

const char* cudnnGetErrorString(int /*status*/) { return standin::DescribeMissing(); }
void cudnnGetLastErrorString(char* text, size_t /*room*/) { *text = '\0'; }

int cudnnCreate(LibraryHandle** handle) { return standin::CreateHandle(handle); }
int cudnnDestroy(LibraryHandle* handle) { return standin::DestroyHandle(handle); }

int cudnnSetStream(LibraryHandle* handle, CUstream stream) {
  return Store(&handle->stream, stream);
}

int cudnnGetStream(LibraryHandle* handle, CUstream* stream) {
  return Store(stream, handle->stream);
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*,
                                                             void*, void*, size_t* bytes) {
  return Store(bytes, 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*,
                                                      void*, void*, void*, size_t* bytes) {
  return Store(bytes, 0);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*,
                                                         size_t* bytes) {
  return Store(bytes, 0);
}

int cudnnBackendCreateDescriptor(int /*kind*/, void** descriptor) {
  return Store(descriptor, new Descriptor);
}

int cudnnBackendDestroyDescriptor(void* descriptor) {
  delete static_cast<Descriptor*>(descriptor);
  return 0;
}

int cudnnBackendSetAttribute(void* opaque, int name, int type, std::int64_t count,
                             const void* values) {
  auto& descriptor = *static_cast<Descriptor*>(opaque);
  const auto* bytes = static_cast<const char*>(values);
  descriptor.attributes[name].assign(bytes, bytes + count * standin::ElementBytes(type));
  if (name == standin::kPlanConfig) {
    descriptor.is_first_engine = (*static_cast<Descriptor* const*>(values))->is_first_engine;
  }
  return 0;
}

int cudnnBackendGetAttribute(void* descriptor, int name, int type, std::int64_t room,
                             std::int64_t* count, void* values) {
  const std::int64_t found = static_cast<Descriptor*>(descriptor)->Read(name, type, room, values);
  return count != nullptr ? Store(count, found) : 0;
}

int cudnnBackendExecute(LibraryHandle* handle, void* /*plan*/, void* pack) {
  void* workspace = nullptr;
  constexpr int kPointerType = 6;
  static_cast<Descriptor*>(pack)->Read(standin::kPackWorkspace, kPointerType, 1,
                                       static_cast<void*>(&workspace));
  return standin::Compute(handle->stream, workspace);
}
}
