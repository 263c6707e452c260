#include "sharing/unshared_file.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>
#include <utility>
#include <vector>

namespace gpustream {
namespace {

struct OpenFiles {
  std::mutex mutex;  // held across fork(), so that no file is open but not yet listed
  std::vector<int*> descriptors;
};

OpenFiles& TheOpenFiles() {
  static OpenFiles* const files = [] {
    pthread_atfork([] { TheOpenFiles().mutex.lock(); }, [] { TheOpenFiles().mutex.unlock(); },
                   [] {
                     OpenFiles& inherited = TheOpenFiles();
                     for (int* each : inherited.descriptors) close(std::exchange(*each, -1));
                     inherited.descriptors.clear();
                     inherited.mutex.unlock();
                   });
    return new OpenFiles;
  }();
  return *files;
}

}  // namespace

UnsharedFile::UnsharedFile(int folder, const std::string& name, int flags) {
  OpenFiles& files = TheOpenFiles();
  const std::lock_guard lock(files.mutex);
  files.descriptors.reserve(files.descriptors.size() + 1);
  descriptor_ = openat(folder, name.c_str(), flags | O_CLOEXEC, 0600);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category());
  files.descriptors.push_back(&descriptor_);
}

UnsharedFile::UnsharedFile(int descriptor) : descriptor_(descriptor) {
  OpenFiles& files = TheOpenFiles();
  const std::lock_guard lock(files.mutex);
  files.descriptors.push_back(&descriptor_);
}

void UnsharedFile::Close() noexcept {
  OpenFiles& files = TheOpenFiles();
  const std::lock_guard lock(files.mutex);
  if (std::erase(files.descriptors, &descriptor_) > 0) close(std::exchange(descriptor_, -1));
}

}  // namespace gpustream
