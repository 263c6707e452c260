#include "preload/pacing.hpp"

#include <fcntl.h>

#include <algorithm>
#include <thread>
#include <utility>

namespace gpustream::preload {
namespace {

using namespace std::chrono_literals;

// A high job stays urgent this long after its work, to bridge the gaps between a request's kernels.
constexpr auto kLinger = 1ms;
constexpr auto kPollInterval = 100us;
// A low job's launches within this time are one step, and it keeps two steps queued. The time runs
// on while the job waits for room, so a kernel that is longer than this is soon a step of its own.
constexpr auto kStepTime = 100us;
// As for pace(). The job's share usually ends a pause sooner.
constexpr auto kLongestPause = 100ms;
// A kernel may be waiting for a later launch, so the wait for room must end.
constexpr auto kLongestWaitForRoom = 1s;
// A sleep would let the GPU run dry after a short kernel.
constexpr auto kSpinningTime = 1ms;

bool IsDefault(CUstream stream) {
  return stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

}  // namespace

Pacing::Pacing(Account& account)
    : account_(account),
      page_(ThePage()),
      kind_(page_ != nullptr ? page_->pacing : JobPage::Pacing::kNone) {}

CUresult Pacing::BeginCapture(Call call, CUstream stream) {
  std::unique_lock lock(mutex_);  // which waits for a query that is under way
  capturing_.push_back(stream);
  has_capture_ = true;
  lock.unlock();
  const CUresult result = call();
  if (result != CUDA_SUCCESS) NoteCaptureEnded(stream);
  return result;
}

CUresult Pacing::EndCapture(Call call, CUstream stream) {
  const CUresult result = call();
  if (!IsCapturing(stream)) NoteCaptureEnded(stream);  // some failures end it too, and some do not
  return result;
}

void Pacing::NoteCaptureEnded(CUstream stream) {
  const std::lock_guard lock(mutex_);
  // One entry only, since all threads' default streams have the same handle.
  if (const auto found = std::ranges::find(capturing_, stream); found != capturing_.end()) {
    capturing_.erase(found);
  }
  has_capture_ = !capturing_.empty();
}

void Pacing::Forget(CUstream stream) {
  NoteCaptureEnded(stream);
  const std::lock_guard lock(mutex_);
  std::erase_if(watched_, [&](const Watched& each) { return each.stream == stream; });
}

void Pacing::Forget(CUcontext context) {
  const std::lock_guard lock(mutex_);
  std::erase_if(watched_, [&](const Watched& each) { return each.context == context; });
  for (auto& [card, board] : boards_) {
    for (Step* step : {&board.older, &board.newer}) {
      if (step->end != nullptr && step->context == context) {
        real::EventDestroy(std::exchange(*step, {}).end);
      }
    }
  }
}

void Pacing::StopGivingWay() noexcept {
  if (kind_ == JobPage::Pacing::kGivesWay) kind_ = JobPage::Pacing::kNone;
}

void Pacing::StopWatching() {
  is_stopped_ = true;
  // This waits for a query that is under way. If a signal's handler exits in the middle of a
  // launch, it is this thread that holds the lock.
  for (const auto start = Clock::now(); Clock::now() - start < kLongestPause;) {
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) return;
    std::this_thread::sleep_for(kPollInterval);
  }
}

Pacing::Board& Pacing::BoardOf(Card& card) {
  Board& board = boards_.try_emplace(&card, card.board).first->second;
  const std::uint64_t openings = page_->ledger_openings;
  if (std::exchange(board.ledger_openings, openings) != openings) {
    const int folder = open(page_->ledger.data(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder >= 0) board.locks.MoveTo(std::make_unique<UnsharedFile>(folder));
  }
  return board;
}

void Pacing::NoteUrgentWork(CUstream stream) {
  // Another thread cannot name this one's default stream, but the legacy stream waits for it.
  const bool is_default = IsDefault(stream);
  CUcontext context = is_default ? CurrentContext() : nullptr;
  if (is_default) stream = CU_STREAM_LEGACY;
  std::unique_lock lock(mutex_);
  for (Watched& each : watched_) {
    if (each.stream != stream || (is_default && each.context != context)) continue;
    each.has_launched = true;
    return;
  }
  lock.unlock();
  if (!is_default) context = ContextOf(stream);
  Card* card = account_.Find(DeviceOf(context));
  if (card == nullptr || card->counts == nullptr) return;
  lock.lock();
  if (!std::exchange(has_watcher_, true)) StartThread("gpustream-pace", [this] { Watch(); });
  watched_.push_back({stream, context, card});
  BoardOf(*card).locks.Show(1U << page_->rank);
  lock.unlock();
  work_came_.notify_one();
}

// Work that failed is over too. The program learns of the failure from its own next call.
bool Pacing::HasFinished(const Watched& watched) const {
  if (is_stopped_ || HasCapture()) return true;
  const RelaxedCapture relaxed;
  const ContextScope scope(watched.stream == CU_STREAM_LEGACY ? watched.context : nullptr);
  return real::StreamQuery(watched.stream) != CUDA_ERROR_NOT_READY;
}

void Pacing::Show() {
  for (auto& entry : boards_) {
    const bool is_urgent = std::ranges::count(watched_, entry.first, &Watched::card) > 0;
    BoardOf(*entry.first).locks.Show(is_urgent ? 1U << page_->rank : 0);
  }
}

void Pacing::Watch() {
  for (std::unique_lock lock(mutex_);;) {
    work_came_.wait(lock, [&] { return !watched_.empty(); });
    lock.unlock();
    std::this_thread::sleep_for(kPollInterval);
    lock.lock();
    const Clock::time_point now = Clock::now();
    for (Watched& each : watched_) {
      // While launches keep coming there is no need to ask, so the driver is left to them.
      if (std::exchange(each.has_launched, false)) {
        each.finished_at.reset();
      } else if (!each.finished_at && HasFinished(each)) {
        each.finished_at = now;
      }
    }
    std::erase_if(watched_, [&](const Watched& each) {
      return now - each.finished_at.value_or(now) >= kLinger;
    });
    Show();
  }
}

void Pacing::GiveWay(CUstream stream) {
  // With nobody to give way to, a short queue would only cost throughput.
  const std::uint64_t contested = page_->contested_cards.load(std::memory_order_relaxed);
  if (contested == 0 && knows_a_card_.load(std::memory_order_relaxed)) return;
  static thread_local Clock::time_point step_began;
  const Clock::time_point now = Clock::now();
  if (now - step_began < kStepTime) return;
  step_began = now;

  CUcontext context = ContextOf(stream);
  Card* card = account_.Find(DeviceOf(context));
  knows_a_card_ = true;
  if (card == nullptr || card->counts == nullptr) return;
  if ((page_->contested_cards >> card->index & 1) == 0) return;

  const RelaxedCapture relaxed;
  Step step{nullptr, CurrentContext()};
  if (real::EventCreate(&step.end, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) return;
  real::EventRecord(step.end, stream);
  std::unique_lock lock(mutex_);
  Board& board = BoardOf(*card);
  if (board.older.end != nullptr) real::EventDestroy(board.older.end);
  board.older = std::exchange(board.newer, step);
  lock.unlock();
  Wait(*card, board);
}

void Pacing::Wait(Card& card, Board& board) {
  const auto is_done = [](const Step& step) {
    return step.end == nullptr || real::EventQuery(step.end) != CUDA_ERROR_NOT_READY;
  };
  const Clock::time_point start = Clock::now();
  Pause pause(board.share, {kLongestPause, page_->min_share});
  for (Clock::time_point now = start;;) {
    std::unique_lock lock(mutex_);
    const bool is_over = pause.IsOver(
        now.time_since_epoch(),
        [&] { return is_done(board.older) || now - start > kLongestWaitForRoom; },
        [&] { return BoardOf(card).locks.HasUrgentWorkAbove(page_->rank); },
        [&] { return is_done(board.newer); });
    lock.unlock();
    if (is_over) return;
    const bool gives_way = pause.deadline().has_value();
    if (gives_way || now - start > kSpinningTime) {
      std::this_thread::sleep_for(kPollInterval);
    } else {
      std::this_thread::yield();
    }
    const Clock::time_point before = std::exchange(now, Clock::now());
    if (gives_way) card.counts.load()->paused_ns += (now - before) / 1ns;
  }
}

}  // namespace gpustream::preload
