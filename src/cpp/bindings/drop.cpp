#include "bindings/drop.hpp"

namespace gpustream::bindings {

void DropAfterWork(GpuKey gpu, std::shared_ptr<void> owner) noexcept {
  if (owner.use_count() != 1 || InForkedChild()) return;
  const py::error_scope error_in_flight;
  CleanUp([&] {
    try {
      const WithoutGil released;
      RunRelease(gpu, [owner = std::move(owner)]() mutable { owner.reset(); });
    } catch (const py::error_already_set& interrupt) {
      RaiseSoon(interrupt);
    }
  });
}

}  // namespace gpustream::bindings
