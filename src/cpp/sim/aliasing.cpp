#include "sim/aliasing.hpp"

#include <algorithm>
#include <map>

#include "sim/host.hpp"

namespace gpustream::sim {
namespace {

// Bytes of a handle, as reached through the mapping at `base`.
struct Window {
  std::uint64_t base;
  Range bytes;
};

using Windows = std::multimap<const Physical*, Window>;

// Leaves out memory that has one address.
Windows WindowsOf(Range range) {
  Windows windows;
  for (const auto& found : TheHost().memory.Overlapping(range)) {
    const auto& [base, mapping] = *found;
    if (!mapping.physical || mapping.physical->times_mapped < 2) continue;
    const std::uint64_t start = std::max(range.address, base);
    const std::uint64_t end = std::min(range.End(), base + mapping.size);
    windows.emplace(mapping.physical.get(), Window{base, {start - base, end - start}});
  }
  return windows;
}

bool Meet(const Windows& windows, Range range) {
  for (const auto& [physical, other] : WindowsOf(range)) {
    const auto [first, last] = windows.equal_range(physical);
    for (auto each = first; each != last; ++each) {
      if (each->second.base != other.base && each->second.bytes.Overlaps(other.bytes)) return true;
    }
  }
  return false;
}

}  // namespace

bool AreAliases(Range first, Range second) {
  const Windows windows = WindowsOf(first);
  return !windows.empty() && Meet(windows, second);
}

bool RacesWithAnAlias(Range range, std::vector<Ticket> after) {
  const Windows windows = WindowsOf(range);
  if (windows.empty()) return false;
  std::map<Ticket, const Operation*> unordered;
  for (const auto& queue : TheHost().scheduler.busy_queues()) {
    for (const Operation& operation : queue->operations) unordered[operation.ticket] = &operation;
  }
  while (!after.empty()) {
    const auto earlier = unordered.extract(after.back());
    after.pop_back();
    if (earlier.empty()) continue;
    after.insert(after.end(), earlier.mapped()->after.begin(), earlier.mapped()->after.end());
  }
  return std::ranges::any_of(unordered, [&](const auto& entry) {
    const Operation& operation = *entry.second;
    // A transfer names what it writes first.
    return operation.engine && !operation.touches.empty() && Meet(windows, operation.touches[0]);
  });
}

}  // namespace gpustream::sim
