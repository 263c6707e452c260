#include "sim/scheduler.hpp"

#include <algorithm>
#include <limits>
#include <utility>

namespace gpustream::sim {
namespace {

constexpr Nanoseconds kForever = std::numeric_limits<Nanoseconds>::max();
// Work that nobody waits for runs at this depth, so that it cannot fill the host's memory.
constexpr std::size_t kDeepestQueue = 1 << 14;

}  // namespace

Ticket Scheduler::Enqueue(const std::shared_ptr<Queue>& queue, Operation operation) {
  queue->last = operation.ticket = std::make_shared<std::optional<Nanoseconds>>();
  if (operation.real_ns > 0) {
    const std::chrono::nanoseconds duration(operation.real_ns);
    queue->last_due = operation.due = std::max(queue->last_due, RealClock::now()) + duration;
  }
  if (queue->operations.empty()) busy_.push_back(queue);
  queue->operations.push_back(std::move(operation));
  Settle();
  if (!manual_ && queue->operations.size() >= kDeepestQueue) {
    RunUntil([&] { return queue->operations.size() <= kDeepestQueue / 2; });
  }
  return queue->last;
}

bool Scheduler::RunUntil(const std::function<bool()>& done) {
  while (!done()) {
    if (!(manual_ ? EndNextWaves(kForever) : RunBurst(done))) return false;
  }
  return true;
}

std::optional<RealClock::time_point> Scheduler::NextDue() const {
  std::optional<RealClock::time_point> next;
  for (const auto& queue : busy_) {
    if (manual_ || !CanStartWhenDue(*queue)) continue;
    const RealClock::time_point due = queue->operations.front().due;
    next = std::min(due, next.value_or(due));
  }
  return next;
}

void Scheduler::SleepUntil(Nanoseconds time_ns) {
  if (!manual_) RunUntil([&] { return now_ns_ >= time_ns; });
  while (EndNextWaves(time_ns)) {
  }
  now_ns_ = std::max(now_ns_, time_ns);
}

void Scheduler::WaitForFinish(Nanoseconds limit_ns) {
  for (const std::uint64_t before = finished_; finished_ == before;) {
    if (!EndNextWaves(limit_ns)) return SleepUntil(limit_ns);
  }
}

void Scheduler::Drop(const Hardware* hardware) {
  const auto dropped = [&](const Queue* queue) {
    return hardware == nullptr || queue->hardware == hardware;
  };
  for (const Wave& wave : waves_) {
    if (!dropped(wave.queue)) continue;
    Hardware& shared = *wave.queue->hardware;
    if (!wave.queue->operations.front().engine) shared.free_slots.Add(wave.slots);
    shared.engine_free_ns = {};
  }
  std::erase_if(waves_, [&](const Wave& wave) { return dropped(wave.queue); });
  std::erase_if(dispatching_, dropped);
  for (const auto& queue : busy_) {
    if (!dropped(queue.get())) continue;
    for (const Operation& operation : queue->operations) *operation.ticket = now_ns_;
    queue->operations.clear();
    queue->started = false;
    queue->in_flight = 0;
  }
  std::erase_if(busy_, [](const auto& queue) { return queue->operations.empty(); });
  Settle();
}

void Scheduler::LetRun(std::uint64_t stream) {
  if (const auto hold = holds_.find(stream); hold != holds_.end()) holds_.erase(hold);
  Settle();
}

void Scheduler::SetManual(bool manual, bool move_data) {
  manual_ = manual;
  // One operation at a time cannot begin with several under way.
  while (!manual_ && EndNextWaves(kForever)) {
  }
  move_data_ = move_data;
  Settle();
}

bool Scheduler::CanStartWhenDue(const Queue& queue) const {
  if (queue.started || queue.operations.empty()) return false;
  if (!holds_.empty() && (holds_.contains(kEveryStream) || holds_.contains(queue.handle))) {
    return false;
  }
  return std::ranges::all_of(queue.operations.front().after, IsDone);
}

bool Scheduler::CanStart(const Queue& queue) const {
  if (!CanStartWhenDue(queue)) return false;
  const Operation& operation = queue.operations.front();
  return operation.real_ns == 0 || manual_ || operation.due <= RealClock::now();
}

void Scheduler::Start(Queue& queue) {
  const Operation& operation = queue.operations.front();
  queue.started = true;
  if (operation.engine) {
    Nanoseconds& free_ns = queue.hardware->engine_free_ns[static_cast<int>(*operation.engine)];
    free_ns = std::max(free_ns, now_ns_) + operation.duration_ns;
    waves_.push_back({free_ns, &queue, {}});
    queue.in_flight = 1;
  } else if (operation.thread_groups > 0) {
    dispatching_.insert(
        std::ranges::upper_bound(dispatching_, queue.priority, {}, &Queue::priority), &queue);
  } else {
    Finish(queue);
  }
}

// May destroy `queue`, if its stream was destroyed while busy.
void Scheduler::Finish(Queue& queue) {
  const Operation& operation = queue.operations.front();
  if (operation.effect && move_data_) operation.effect();
  *operation.ticket = now_ns_;
  ++finished_;
  queue.operations.pop_front();
  queue.started = false;
  if (queue.operations.empty()) {
    busy_.erase(std::ranges::find(busy_, &queue, &std::shared_ptr<Queue>::get));
  }
}

void Scheduler::Dispatch() {
  for (auto next = dispatching_.begin(); next != dispatching_.end();) {
    Queue& queue = **next;
    Operation& kernel = queue.operations.front();
    Slots slots;
    const auto count =
        queue.hardware->free_slots.Take(queue.allowed_slots, kernel.thread_groups, slots);
    if (count > 0) {
      if (kernel.on_dispatch) kernel.on_dispatch(slots);
      waves_.push_back({now_ns_ + kernel.duration_ns, &queue, std::move(slots)});
      kernel.thread_groups -= count;
      ++queue.in_flight;
    }
    next = kernel.thread_groups == 0 ? dispatching_.erase(next) : next + 1;
  }
}

void Scheduler::Settle() {
  for (std::size_t i = 0; manual_ && i < busy_.size();) {
    if (CanStart(*busy_[i])) {
      Start(*busy_[i]);
      i = 0;  // it may have finished at once, and so let an earlier stream go on
    } else {
      ++i;
    }
  }
  Dispatch();
}

bool Scheduler::EndNextWaves(Nanoseconds limit_ns) {
  if (waves_.empty()) return false;
  Nanoseconds end_ns = kForever;
  for (const Wave& wave : waves_) end_ns = std::min(end_ns, wave.end_ns);
  if (end_ns > limit_ns) return false;
  now_ns_ = end_ns;
  for (auto wave = waves_.begin(); wave != waves_.end();) {
    if (wave->end_ns != end_ns) {
      ++wave;
      continue;
    }
    Queue& queue = *wave->queue;
    const Operation& operation = queue.operations.front();
    if (!operation.engine) queue.hardware->free_slots.Add(wave->slots);
    wave = waves_.erase(wave);
    if (--queue.in_flight == 0 && operation.thread_groups == 0) Finish(queue);
  }
  Settle();
  return true;
}

bool Scheduler::RunBurst(const std::function<bool()>& done) {
  std::vector<std::shared_ptr<Queue>> ready;
  for (const auto& queue : busy_) {
    if (CanStart(*queue)) ready.push_back(queue);
  }
  if (ready.empty()) return false;
  Queue& queue = *ready[random_() % ready.size()];
  // Long bursts let one stream overtake all of another; short ones cut between neighbours.
  std::uint64_t length = random_() % 2 == 0 ? queue.operations.size() : 1 + random_() % 3;
  do {
    Start(queue);
    Dispatch();
    while (EndNextWaves(kForever)) {
    }
  } while (--length > 0 && CanStart(queue) && !done());
  return true;
}

}  // namespace gpustream::sim
