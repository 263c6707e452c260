// The connection to the job's keeper, which makes every decision. host/keeper.py has the messages.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "sharing/job_page.hpp"
#include "sharing/unshared_file.hpp"

namespace gpustream::preload {

inline constexpr const char* kJobVariable = "GPUSTREAM_TENANT";

// The job that the variable names, or null. Holding it tells the keeper that the job goes on.
JobPage* ThePage();

// Starts a thread that takes none of the program's signals, and is never joined.
void StartThread(const char* name, std::function<void()> body);

class Keeper {
 public:
  struct Reply {
    bool is_yes;
    std::string text;
  };
  // Answers a question of the keeper's, on a thread of ours. It gets an empty one each second.
  using Listener = std::function<std::string(const std::string&)>;

  explicit Keeper(Listener listener) : listener_(std::move(listener)) {}

  // Connects at the first call. Without a keeper the answer is no, so a cap is never lifted.
  Reply Ask(const std::string& request);

 private:
  using Socket = std::unique_ptr<UnsharedFile>;

  bool Connect();
  void Listen(int socket) const;

  Listener listener_;
  std::mutex mutex_;
  Socket requests_;  // its end tells the keeper that this process's memory is free
  Socket questions_;
  // The job's locked file in the ledger, which keeps the job's room if the keeper is killed.
  Socket entry_;
  bool is_lost_ = false;
};

}  // namespace gpustream::preload
