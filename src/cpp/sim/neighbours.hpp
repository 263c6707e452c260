// The other processes on a simulated card.
#pragma once

#include <cstdint>
#include <string>

namespace gpustream::sim {

// What a process holds is the length of its lock on the card's file. So the kernel forgets it when
// the process dies, and a forked child inherits none of it.
class Neighbours {
 public:
  // Until then there are none. False if the file cannot be opened.
  bool Join(const std::string& card_file);

  // Tells the others what this process holds.
  void Hold(std::uint64_t bytes) const;
  std::uint64_t HeldBytes() const;

 private:
  int file_ = -1;  // open for good, like the driver
};

}  // namespace gpustream::sim
