#include "interop/routes.hpp"

#include <algorithm>

#include "stream/registry.hpp"

namespace gpustream {
namespace {

// A pointer, which outlasts the thread's destructors: PyTorch's may allocate or free.
std::vector<Route>*& ThreadBlocks() noexcept {
  thread_local std::vector<Route>* blocks = nullptr;
  return blocks;
}

}  // namespace

void Tenant::NoteStream(CUstream handle) {
  if (noted_last_.load(std::memory_order_relaxed) == handle) return;
  const std::lock_guard lock(mutex_);
  noted_.insert(handle);
  noted_last_ = handle;
}

std::set<CUstream> Tenant::NotedStreams() {
  const std::lock_guard lock(mutex_);
  return noted_;
}

Routes& Routes::Get() {
  RefuseInForkedChild();
  static Routes& routes = *new Routes;  // outlives static destructors
  return routes;
}

void Routes::Add(const std::shared_ptr<StreamSet>& streams, const std::shared_ptr<Tenant>& tenant) {
  const std::lock_guard lock(capped_mutex_);
  std::erase_if(capped_, [](const auto& known) { return known.first.expired(); });
  capped_[streams] = tenant;
}

std::vector<std::shared_ptr<Tenant>> Routes::TenantsOn(const Driver& driver, int gpu) {
  std::vector<std::shared_ptr<Tenant>> tenants;
  {
    const std::lock_guard lock(capped_mutex_);
    for (const auto& [streams, tenant] : capped_) tenants.push_back(tenant.lock());
  }
  std::erase_if(tenants, [&](const auto& each) { return !each || !each->IsOn(driver, gpu); });
  return tenants;
}

std::shared_ptr<Tenant> Routes::PayerOf(const GpuStream& stream) {
  const std::shared_ptr<StreamSet> streams = StreamRegistry::Get().SetOf(stream);
  const std::lock_guard lock(capped_mutex_);
  const auto found = capped_.find(streams);
  return found == capped_.end() ? nullptr : found->second.lock();
}

void Routes::Enter(Route block) {
  if (ThreadBlocks() == nullptr) ThreadBlocks() = new std::vector<Route>;
  ThreadBlocks()->push_back(std::move(block));
}

void Routes::Leave() {
  if (ThreadBlocks() == nullptr) throw ConflictError("this thread has no block to leave");
  ThreadBlocks()->pop_back();
  if (ThreadBlocks()->empty()) delete std::exchange(ThreadBlocks(), nullptr);
}

Route Routes::BlockOn(const Driver& driver, int gpu) {
  const std::vector<Route>* blocks = ThreadBlocks();
  if (blocks == nullptr) return {};
  const auto found = std::find_if(blocks->rbegin(), blocks->rend(), [&](const Route& block) {
    return block.tenant->IsOn(driver, gpu);
  });
  return found == blocks->rend() ? Route{} : *found;
}

void Routes::BeginDefault(std::shared_ptr<Tenant> tenant) {
  const std::lock_guard lock(capped_mutex_);
  defaults_.push_back(std::move(tenant));
  has_defaults_ = true;
}

void Routes::EndDefault(const std::shared_ptr<Tenant>& tenant) {
  const std::lock_guard lock(capped_mutex_);
  const auto found = std::ranges::find(defaults_, tenant);
  if (found != defaults_.end()) defaults_.erase(found);
  has_defaults_ = !defaults_.empty();
}

Route Routes::OfStream(const Driver& driver, CUstream handle) {
  if (handle == nullptr) return {};
  if (const std::vector<Route>* blocks = ThreadBlocks()) {
    const Route& innermost = blocks->back();
    if (innermost.stream->handle() == handle && &innermost.stream->driver() == &driver) {
      return innermost;
    }
  }
  std::shared_ptr<GpuStream> ours = StreamRegistry::Get().Find(driver, handle);
  if (!ours) return {};
  std::shared_ptr<Tenant> payer = PayerOf(*ours);
  if (!payer) throw ClosedError("the current stream's virtual device is closed");
  return {std::move(payer), std::move(ours)};
}

Route Routes::OfDefault(const Driver& driver, int gpu, CUstream handle) {
  if (!has_defaults_) return {};
  std::unique_lock lock(capped_mutex_);
  const auto found =
      std::ranges::find_if(defaults_, [&](const auto& each) { return each->IsOn(driver, gpu); });
  if (found == defaults_.end()) return {};
  std::shared_ptr<Tenant> tenant = *found;
  lock.unlock();
  return RouteTo(std::move(tenant), handle);
}

Route Routes::OfAnyone(const Driver& driver, int gpu, CUstream handle) {
  if (Route route = OfStream(driver, handle)) return route;
  if (Route route = OfDefault(driver, gpu, handle)) return route;
  return RouteTo(Uncapped(driver, gpu), handle);
}

std::shared_ptr<Tenant> Routes::Uncapped(const Driver& driver, int gpu) {
  const std::lock_guard lock(uncapped_mutex_);
  if (const auto found = uncapped_.find({&driver, gpu}); found != uncapped_.end()) {
    return found->second;
  }
  const std::shared_ptr<Context> context = Context::OfGpu(driver, gpu);
  // Plain cuMemAlloc memory, as the library would have had: peer access and NCCL then work as ever.
  const AllocatorOptions options{.name = "PyTorch outside the virtual devices",
                                 .limit_bytes = context->gpu().total_bytes,
                                 .grow = true,
                                 .backing = Backing::kRegions};
  auto tenant = std::make_shared<Tenant>(std::make_shared<Allocator>(context, options),
                                         GpuStream::FromHandle(*context, nullptr), false);
  return uncapped_[{&driver, gpu}] = std::move(tenant);
}

MemoryStats Routes::UncappedStats(const Driver& driver, int gpu) {
  const std::lock_guard lock(uncapped_mutex_);
  const auto found = uncapped_.find({&driver, gpu});
  return found == uncapped_.end() ? MemoryStats{} : found->second->allocator->Stats();
}

void Routes::TrimUncapped(const Driver& driver) {
  std::vector<Allocator*> allocators;
  {
    const std::lock_guard lock(uncapped_mutex_);
    for (const auto& [gpu, tenant] : uncapped_) {
      if (gpu.first == &driver) allocators.push_back(tenant->allocator.get());
    }
  }
  for (Allocator* allocator : allocators) allocator->Trim();
}

Route RouteTo(std::shared_ptr<Tenant> tenant, CUstream handle) {
  std::shared_ptr<GpuStream> stream = !tenant->capped && handle == nullptr
                                          ? tenant->stream
                                          : GpuStream::FromHandle(tenant->gpu(), handle);
  return {std::move(tenant), std::move(stream)};
}

}  // namespace gpustream
