#include "interop/routes.hpp"

#include <algorithm>

#include "stream/registry.hpp"

namespace gpustream {
namespace {

thread_local const OpenBlock* innermost_block = nullptr;  // that binds PyTorch
thread_local OpenBlock* innermost_of_any_kind = nullptr;

}  // namespace

void VirtualDevice::NoteStream(CUstream handle) {
  if (noted_last_.load(std::memory_order_relaxed) == handle) return;
  const std::lock_guard lock(mutex_);
  noted_.insert(handle);
  noted_last_ = handle;
}

std::set<CUstream> VirtualDevice::NotedStreams() {
  const std::lock_guard lock(mutex_);
  return noted_;
}

OpenBlock::OpenBlock(Route its_route, Options options, Hold hold)
    : route(std::move(its_route)),
      is_default(options.is_default),
      is_swappable(options.is_swappable),
      outer_(innermost_block),
      enclosing_(innermost_of_any_kind),
      hold_(std::move(hold)) {
  Routes& routes = Routes::Get();
  const std::lock_guard lock(routes.mutex_);
  routes.open_.push_back(this);
  routes.defaults_ += static_cast<int>(is_default);
  ++TorchUsage::Get().open_blocks;
  if (options.binds_torch) innermost_block = this;
  if (options.binds_thread) innermost_of_any_kind = this;
}

OpenBlock::~OpenBlock() {
  if (innermost_block == this) innermost_block = outer_;
  if (innermost_of_any_kind == this) innermost_of_any_kind = enclosing_;
  if (InForkedChild()) return;
  Routes& routes = Routes::Get();
  const std::lock_guard lock(routes.mutex_);
  std::erase(routes.open_, this);
  routes.defaults_ -= static_cast<int>(is_default);
  --TorchUsage::Get().open_blocks;
}

const Route* OpenBlock::InThisThread(const Driver& driver, int gpu) noexcept {
  for (const OpenBlock* block = innermost_block; block != nullptr; block = block->outer_) {
    if (block->route.device->IsOn(driver, gpu)) return &block->route;
  }
  return nullptr;
}

std::optional<bool> OpenBlock::IsSwappableHere(const Allocator& allocator) noexcept {
  for (const OpenBlock* block = innermost_of_any_kind; block != nullptr;
       block = block->enclosing_) {
    if (block->route.device->allocator.get() == &allocator) return block->is_swappable;
  }
  return std::nullopt;
}

void OpenBlock::WakeUntilEnd(Allocator& allocator) {
  Hold hold = allocator.Wake();
  if (OpenBlock* block = innermost_of_any_kind)
    block->others_.try_emplace(&allocator, std::move(hold));
}

Routes& Routes::Get() {
  RefuseInForkedChild();
  static Routes& routes = *new Routes;  // outlives static destructors
  return routes;
}

void Routes::Add(const std::shared_ptr<StreamSet>& streams,
                 const std::shared_ptr<VirtualDevice>& device) {
  const std::lock_guard lock(mutex_);
  std::erase_if(devices_, [](const auto& known) { return known.first.expired(); });
  std::erase_if(last_payers_, [](const auto& known) { return known.second.expired(); });
  devices_[streams] = device;
}

std::vector<std::shared_ptr<VirtualDevice>> Routes::DevicesOn(const Driver& driver, int gpu) {
  std::vector<std::shared_ptr<VirtualDevice>> devices;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [streams, device] : devices_) devices.push_back(device.lock());
  }
  std::erase_if(devices, [&](const auto& each) { return !each || !each->IsOn(driver, gpu); });
  return devices;
}

std::shared_ptr<VirtualDevice> Routes::PayerOf(const GpuStream& stream) {
  const std::shared_ptr<StreamSet> streams = StreamRegistry::Get().SetOf(stream);
  const std::lock_guard lock(mutex_);
  const auto found = devices_.find(streams);
  return found == devices_.end() ? nullptr : found->second.lock();
}

std::vector<Route> Routes::OpenBlocksOn(const Driver& driver, int gpu) {
  std::vector<Route> blocks;
  const std::lock_guard lock(mutex_);
  for (const OpenBlock* block : open_) {
    if (block->route.device->IsOn(driver, gpu)) blocks.push_back(block->route);
  }
  return blocks;
}

bool Routes::AreBlocksSwappable(const VirtualDevice& device) {
  bool has_any = false;
  const std::lock_guard lock(mutex_);
  for (const OpenBlock* block : open_) {
    if (block->route.device.get() != &device) continue;
    if (!block->is_swappable) return false;
    has_any = true;
  }
  return has_any;
}

Route Routes::OfStream(const Driver& driver, CUstream handle) {
  if (handle == nullptr) return {};
  if (const OpenBlock* block = innermost_block) {
    const GpuStream& stream = *block->route.stream;
    if (stream.handle() == handle && &stream.driver() == &driver) return block->route;
    const std::shared_ptr<GpuStream>& side = block->side_stream_;
    if (side && side->handle() == handle) return {block->route.device, side};
  }
  std::shared_ptr<GpuStream> ours = StreamRegistry::Get().Find(driver, handle);
  if (!ours) return {};
  std::shared_ptr<VirtualDevice> payer = PayerOf(*ours);
  return {std::move(payer), std::move(ours)};
}

void Routes::NoteSideStream(const Route& route) noexcept {
  const OpenBlock* block = innermost_block;
  if (block != nullptr && block->route.device == route.device && route.stream->is_lasting()) {
    block->side_stream_ = route.stream;
  }
}

std::shared_ptr<VirtualDevice> Routes::PayerOfOtherStream(const Driver& driver, int gpu,
                                                          CUstream handle,
                                                          bool (*is_in_backward)()) {
  const Route* block = OpenBlock::InThisThread(driver, gpu);
  if (handle == nullptr && block == nullptr && defaults_ == 0) return nullptr;
  const std::lock_guard lock(mutex_);
  // All threads share the default stream, so it says nothing of whose backward() this is.
  if (block != nullptr) {
    if (handle != nullptr) last_payers_[handle] = block->device;
    return block->device;
  }
  if (const auto last = last_payers_.find(handle); last != last_payers_.end()) {
    if (is_in_backward() && !last->second.expired()) return last->second.lock();
    last_payers_.erase(last);
  }
  const auto found = std::ranges::find_if(open_, [&](const OpenBlock* each) {
    return each->is_default && each->route.device->IsOn(driver, gpu);
  });
  return found == open_.end() ? nullptr : (*found)->route.device;
}

}  // namespace gpustream
