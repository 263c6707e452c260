// A file whose locks end with this process.
#pragma once

#include <string>

namespace gpustream {

// A lock on an open file description lasts while any process has that description, so a forked
// child would keep a dead parent's locks. Every child closes these at once, however it was forked.
class UnsharedFile {
 public:
  // As openat(). Throws std::system_error.
  UnsharedFile(int folder, const std::string& name, int flags);
  // Takes over a descriptor. A child that is forked before then keeps it.
  explicit UnsharedFile(int descriptor);
  UnsharedFile(const UnsharedFile&) = delete;
  UnsharedFile& operator=(const UnsharedFile&) = delete;
  ~UnsharedFile() { Close(); }

  // -1 once it is closed, and in a forked child.
  int descriptor() const noexcept { return descriptor_; }
  void Close() noexcept;

 private:
  int descriptor_ = -1;
};

}  // namespace gpustream
