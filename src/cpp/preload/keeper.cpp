#include "preload/keeper.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <thread>

namespace gpustream::preload {
namespace {

constexpr int kListenerTickMs = 1000;

bool Send(int socket, const std::string& text) {
  while (send(socket, text.data(), text.size(), MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

// Empty if the keeper has gone. A descriptor that comes with the text replaces `file`.
std::string Receive(int socket, std::unique_ptr<UnsharedFile>* file = nullptr) {
  std::string text(16 << 10, '\0');
  iovec bytes{text.data(), text.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
  message.msg_iov = &bytes;
  message.msg_iovlen = 1;
  message.msg_control = control.data();
  message.msg_controllen = file != nullptr ? control.size() : 0;
  ssize_t size = 0;
  while ((size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC)) < 0) {
    if (errno != EINTR) return {};
  }
  if (const cmsghdr* sent = CMSG_FIRSTHDR(&message); sent != nullptr && file != nullptr) {
    int descriptor = -1;
    std::memcpy(&descriptor, CMSG_DATA(sent), sizeof descriptor);
    *file = std::make_unique<UnsharedFile>(descriptor);
  }
  text.resize(size);
  return text;
}

}  // namespace

JobPage* ThePage() {
  static constinit std::atomic<JobPage*> page = nullptr;
  // A Ray worker is given its job after it has started, so a failure is not remembered.
  if (page == nullptr) [[unlikely]] {
    const char* name = std::getenv(kJobVariable);
    if (JobPage* found = name != nullptr ? JobPage::Attach(name) : nullptr) page = found;
  }
  return page;
}

void StartThread(const char* name, std::function<void()> body) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  try {
    std::thread thread(std::move(body));
    pthread_setname_np(thread.native_handle(), name);
    thread.detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the cap needs no thread
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

Keeper::Reply Keeper::Ask(const std::string& request) {
  const std::lock_guard lock(mutex_);
  if (ThePage() == nullptr) {
    return {false, std::string(kJobVariable) +
                       " names no job that this process can join, so it gets no GPU memory. The "
                       "job has ended, or this process has another user or IPC namespace."};
  }
  std::string reply;
  if (!is_lost_ && (requests_ || Connect()) && Send(requests_->descriptor(), request)) {
    reply = Receive(requests_->descriptor(), &entry_);
  }
  is_lost_ = reply.empty();
  if (!is_lost_) return {reply[0] == '+', reply.substr(1)};
  return {false,
          "this process cannot reach its job's keeper, so it gets no more GPU memory than it was "
          "granted. The keeper was killed, or this process has another network namespace."};
}

bool Keeper::Connect() {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  std::memcpy(address.sun_path + 1, ThePage()->name.data(), JobPage::kAddressLength);
  constexpr socklen_t kLength = offsetof(sockaddr_un, sun_path) + 1 + JobPage::kAddressLength;
  requests_ = std::make_unique<UnsharedFile>(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const int requests = requests_->descriptor();
  while (connect(requests, reinterpret_cast<sockaddr*>(&address), kLength) != 0) {
    if (errno != EINTR) return false;
  }
  if (!Send(requests, ThePage()->name.data())) return false;
  if (Receive(requests, &questions_).empty() || !questions_) return false;
  StartThread("gpustream", [this] { Listen(questions_->descriptor()); });
  return true;
}

void Keeper::Listen(int socket) const {
  for (pollfd waiting{socket, POLLIN, 0};;) {
    if (poll(&waiting, 1, kListenerTickMs) <= 0) {
      listener_("");
    } else if (const std::string question = Receive(socket);
               question.empty() || !Send(socket, "+" + listener_(question))) {
      return;
    }
  }
}

}  // namespace gpustream::preload
