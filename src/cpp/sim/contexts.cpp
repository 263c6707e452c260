// The lives of primary and green contexts.
#include "sim/host.hpp"

namespace gpustream::sim {

std::shared_ptr<Context> Host::NewContext(Gpu& gpu, std::vector<unsigned> sms) {
  auto context = std::make_shared<Context>();
  context->gpu = &gpu;
  context->sms = std::move(sms);
  context->handle = contexts.Add(context);
  return context;
}

std::shared_ptr<Context> Host::CurrentContext() {
  const auto& stack = ThisThread().contexts;
  if (stack.empty()) Misuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
  CheckAlive(*stack.back());
  return stack.back();
}

void Host::RetainPrimary(Gpu& gpu) {
  if (gpu.retains == 0) {
    if (gpu.TakenBytes() > gpu.description.free_bytes) Refuse(CUDA_ERROR_OUT_OF_MEMORY);
    gpu.primary = NewContext(gpu, gpu.AllSms());
  }
  ++gpu.retains;
  gpu.TellNeighbours();
}

void Host::ReleasePrimary(Gpu& gpu) {
  if (gpu.retains == 0) Misuse(CUDA_ERROR_INVALID_CONTEXT, "the primary context is not retained");
  if (--gpu.retains > 0) return;
  scheduler.Drop(&gpu.hardware);
  // The card gets its memory back, but handles stay in their tables so that a leak still shows.
  for (auto& [address, mapping] : memory.mappings) {
    if (mapping.owner != gpu.primary) continue;
    CheckUnused({address, mapping.size});  // by another GPU
    mapping.physical.reset();
  }
  const auto is_of_gpu = [&](const auto& entry) { return entry.second->gpu == &gpu; };
  std::erase_if(sm_resources.live, is_of_gpu);
  std::erase_if(descriptors.live, is_of_gpu);
  DestroyContext(*gpu.primary);
  gpu.primary.reset();
  gpu.TellNeighbours();
}

void Host::DestroyContext(Context& context) {
  context.alive = false;
  context.default_streams.clear();
  contexts.Remove(context.handle);
}

}  // namespace gpustream::sim
