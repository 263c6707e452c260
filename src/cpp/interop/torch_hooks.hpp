// gpustream in front of PyTorch's caching allocator, which stays in place.
//
// An allocation goes to one of three places:
//   - to PyTorch, if a graph or a MemPool claims the stream. See torch_pools.hpp.
//   - to a virtual device, if the stream is the device's or a default block is open.
//   - to PyTorch otherwise, uncapped and counted.
// PyTorch calls the hooks from any thread, with or without the GIL, and after the interpreter has
// gone.
#pragma once

namespace gpustream {

// torch::Inspect must have found the allocator. With `installed`, before PyTorch has any tensor,
// devices serve their own streams. Without it they are left to use()'s MemPools.
void HookTorch(bool installed);

}  // namespace gpustream
