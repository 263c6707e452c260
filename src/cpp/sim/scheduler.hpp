// When queued work runs. There are no threads: work advances only inside these methods.
//
// By default one operation runs at a time, from streams picked by a seeded generator, and only
// while someone waits. With a manual clock all streams run side by side: a transfer takes its turn
// on an engine, and a kernel's thread groups take free slots, most urgent stream first, until they
// end.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "sim/address_space.hpp"
#include "sim/slots.hpp"

namespace gpustream::sim {

using Nanoseconds = std::int64_t;
using RealClock = std::chrono::steady_clock;

constexpr std::uint64_t kDeviceBytesPerNs = 1000;
constexpr std::uint64_t kBusBytesPerNs = 25;
constexpr Nanoseconds kTransferSetupNs = 2000;

enum class Engine : std::uint8_t { kUpload, kDownload, kOnDevice };

// What the streams of one GPU compete for.
struct Hardware {
  Slots free_slots;
  std::array<Nanoseconds, 3> engine_free_ns{};
};

// Holds the time at which an operation finished, once it has.
using Ticket = std::shared_ptr<std::optional<Nanoseconds>>;

inline bool IsDone(const Ticket& ticket) { return !ticket || ticket->has_value(); }

// A transfer if it has an engine, a kernel if it has thread groups, and otherwise only a point in
// order.
struct Operation {
  const char* call = "";
  std::vector<Ticket> after;
  std::vector<Range> touches;
  std::optional<Engine> engine;
  std::uint64_t kernel = 0;  // its handle
  std::uint64_t thread_groups = 0;
  Nanoseconds duration_ns = 0;  // of the transfer, or of one thread group
  Nanoseconds real_ns = 0;      // how long it keeps its stream busy by the host's own clock
  RealClock::time_point due;    // when that time is over
  std::function<void(const Slots&)> on_dispatch;
  std::function<void()> effect;
  Ticket ticket;
};

// The scheduler's side of a stream.
struct Queue {
  std::uint64_t handle = 0;
  int priority = 0;
  Hardware* hardware = nullptr;
  Slots allowed_slots;
  std::deque<Operation> operations;
  Ticket last;
  RealClock::time_point last_due;
  bool started = false;         // the first operation has
  std::uint64_t in_flight = 0;  // its waves that have not ended
};

class Scheduler {
 public:
  static constexpr std::uint64_t kEveryStream = 0;

  Ticket Enqueue(const std::shared_ptr<Queue>& queue, Operation operation);

  // Runs work until `done()`. False if what remains is held.
  bool RunUntil(const std::function<bool()>& done);
  // When the next operation that waits only for real time to pass can run.
  std::optional<RealClock::time_point> NextDue() const;
  void SleepUntil(Nanoseconds time_ns);
  // Sleeps, but only until an operation finishes.
  void WaitForFinish(Nanoseconds limit_ns);
  // Ends the work of one GPU, or with null of all, without its effects.
  void Drop(const Hardware* hardware);

  void Hold(std::uint64_t stream) { holds_.insert(stream); }
  void LetRun(std::uint64_t stream);
  void Seed(std::uint64_t seed) { random_.seed(seed); }
  void SetManual(bool manual, bool move_data);

  bool manual() const { return manual_; }
  Nanoseconds now_ns() const { return now_ns_; }
  const std::vector<std::shared_ptr<Queue>>& busy_queues() const { return busy_; }

 private:
  // A transfer, or the thread groups of a kernel that started together.
  struct Wave {
    Nanoseconds end_ns;
    Queue* queue;
    Slots slots;
  };

  bool CanStartWhenDue(const Queue& queue) const;
  bool CanStart(const Queue& queue) const;
  void Start(Queue& queue);
  void Finish(Queue& queue);
  void Dispatch();
  // With a manual clock, starts all that can start at this instant.
  void Settle();
  // Moves the clock to the next end of a wave. False if none comes by `limit_ns`.
  bool EndNextWaves(Nanoseconds limit_ns);
  // Runs a random stretch of a random stream. False if no stream can run.
  bool RunBurst(const std::function<bool()>& done);

  Nanoseconds now_ns_ = 0;
  std::uint64_t finished_ = 0;  // operations
  bool manual_ = false;
  bool move_data_ = true;
  std::mt19937_64 random_{0};  // NOLINT(bugprone-random-generator-seed): runs must repeat
  std::multiset<std::uint64_t> holds_;
  std::vector<std::shared_ptr<Queue>> busy_;
  std::vector<Queue*> dispatching_;  // kernels with thread groups left, by priority and then by age
  std::vector<Wave> waves_;
};

}  // namespace gpustream::sim
