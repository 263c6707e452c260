#include "sim/control.hpp"

#include <algorithm>

#include "sim/api/api.hpp"
#include "sim/host.hpp"

namespace gpustream::sim {
namespace {

// The host, locked until the end of the expression or scope that holds this.
class LockedHost {
 public:
  Host* operator->() const { return &TheHost(); }

 private:
  std::lock_guard<std::mutex> lock_{TheHost().mutex};
};

template <typename Counts>
const char* CountsAsText(Host& host, const Counts& counts) {
  std::string& text = host.ThisThread().text;
  text.clear();
  for (const auto& [name, count] : counts) {
    if (count > 0) text.append(name).append(" ").append(std::to_string(count)).append("\n");
  }
  return text.c_str();
}

std::map<std::string_view, std::uint64_t> CountLiveHandles(const Host& host) {
  std::map<std::string_view, std::uint64_t> counts{
      {"green_contexts", host.green_contexts.live.size()},
      {"streams", host.streams.live.size()},
      {"events", host.events.live.size()},
      {"memory_handles", host.physical.live.size()},
      {"reservations", host.memory.reservations.size()},
      {"libraries", host.libraries.live.size()},
      {"graphs", host.graphs.live.size() + host.executable_graphs.live.size()},
  };
  for (const Gpu& gpu : host.gpus) {
    counts["context_retains"] += gpu.retains;
    counts["device_bytes"] += gpu.used_bytes;
  }
  for (const auto& [address, mapping] : host.memory.mappings) {
    if (mapping.kind == Mapping::Kind::kVirtual) ++counts["mappings"];
    if (mapping.kind == Mapping::Kind::kAllocated) ++counts["allocations"];
    if (mapping.kind == Mapping::Kind::kPinned) {
      ++counts["pinned_allocations"];
      counts["pinned_bytes"] += mapping.size;
    }
  }
  return counts;
}

bool ConfigureHost(const GpustreamSimGpu* gpus, int count, const GpustreamSimDriver* driver) {
  const LockedHost host;
  if (count < 0 || !host->Configure({gpus, static_cast<std::size_t>(count)})) return false;
  host->driver = driver != nullptr ? *driver : GpustreamSimDriver{};
  return true;
}

void ReleaseHold(void* stream) {
  const LockedHost host;
  host->scheduler.LetRun(AsNumber(stream));
  host->changed.notify_all();
}

bool PlanFailure(const char* call, std::uint64_t nth, std::uint64_t times, int code) {
  if (nth == 0 || times == 0 || code == 0 || (call != nullptr && !IsImplemented(call)))
    return false;
  LockedHost()->failures.push_back(
      {call != nullptr ? call : "", nth - 1, times, static_cast<CUresult>(code)});
  return true;
}

int CancelFailures() {
  const auto failures = std::exchange(LockedHost()->failures, {});
  return static_cast<int>(std::ranges::count(failures, false, &PlannedFailure::begun));
}

bool SetForeignBytes(int ordinal, std::uint64_t bytes) {
  const LockedHost host;
  if (ordinal < 0 || std::cmp_greater_equal(ordinal, host->gpus.size())) return false;
  Gpu& gpu = host->gpus[ordinal];
  if (bytes > gpu.FreeBytes() + gpu.foreign_bytes) return false;
  gpu.foreign_bytes = bytes;
  return true;
}

const char* CallCounts() {
  const LockedHost host;
  return CountsAsText(TheHost(), host->call_counts);
}

const char* LiveHandles() {
  const LockedHost host;
  return CountsAsText(TheHost(), CountLiveHandles(TheHost()));
}

const char* TakeViolations() {
  const LockedHost host;
  std::string& text = host->ThisThread().text;
  text.clear();
  for (const std::string& violation : std::exchange(host->violations, {})) text += violation + "\n";
  return text.c_str();
}

constexpr GpustreamSimControl kControl{
    .configure = ConfigureHost,
    .hide = [](const char* call) { LockedHost()->hidden_calls.emplace(call); },
    .hold = [](void* stream) { LockedHost()->scheduler.Hold(AsNumber(stream)); },
    .release = ReleaseHold,
    .seed = [](std::uint64_t seed) { LockedHost()->scheduler.Seed(seed); },
    .drain = [] { LockedHost()->scheduler.RunUntil([] { return false; }); },
    .fail = PlanFailure,
    .cancel_failures = CancelFailures,
    .set_sticky_error = [](int code) { LockedHost()->SetStickyError(static_cast<CUresult>(code)); },
    .set_foreign_bytes = SetForeignBytes,
    .call_counts = CallCounts,
    .live_handles = LiveHandles,
    .take_violations = TakeViolations,
    .set_manual_clock =
        [](bool manual, bool move_data) { LockedHost()->scheduler.SetManual(manual, move_data); },
    .now_ns = [] { return LockedHost()->scheduler.now_ns(); },
    .sleep_until_ns = [](std::int64_t time_ns) { LockedHost()->scheduler.SleepUntil(time_ns); },
    .wait_ns = [](std::int64_t limit_ns) { LockedHost()->scheduler.WaitForFinish(limit_ns); },
    .set_reservable_bytes =
        [](std::uint64_t bytes) { LockedHost()->memory.reservable_bytes = bytes; },
};

}  // namespace
}  // namespace gpustream::sim

const GpustreamSimControl* gpustream_sim_control() { return &gpustream::sim::kControl; }
