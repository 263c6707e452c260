// One handle may be mapped at several addresses. What is written through one of them is seen
// through another only by work that starts after the writing operation has completed.
#pragma once

#include <vector>

#include "sim/address_space.hpp"
#include "sim/scheduler.hpp"

namespace gpustream::sim {

// Whether two ranges share memory at different addresses.
bool AreAliases(Range first, Range second);

// Whether work that waits for `after` could read `range` before or while queued work writes the
// same memory through another address.
bool RacesWithAnAlias(Range range, std::vector<Ticket> after);

}  // namespace gpustream::sim
