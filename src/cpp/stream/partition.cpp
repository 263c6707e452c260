#include "stream/partition.hpp"

#include <algorithm>
#include <climits>
#include <mutex>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "stream/registry.hpp"
#include "stream/wait.hpp"

namespace gpustream {
namespace {

constexpr int kOldestVersion = 12050;

// Indices into a Split, ascending.
using Pieces = std::vector<std::size_t>;

class Partition;

// The outputs of one split call: equal groups, then the remainder. Separate splits overlap, so all
// partitions in use on a GPU come from one, or from splits of its pieces.
struct Split {
  std::vector<CUdevResource> pieces;
  unsigned groups = 0;
  // From CUDA 13.1 on, a remainder that is aligned otherwise cannot share a partition with groups.
  bool remainder_stands_alone = false;
  // Not 0: there is one group, cut to this size. Otherwise groups are as small as the card allows.
  unsigned sized_at = 0;
  // What was split, unless that was the whole GPU.
  std::shared_ptr<const Partition> parent = nullptr;

  unsigned group_size() const noexcept { return pieces.front().sm.smCount; }

  unsigned GroupsFor(std::span<const int> sm_counts) const noexcept {
    unsigned needed = 0;
    for (const unsigned count : sm_counts) needed += (count + group_size() - 1) / group_size();
    return needed;
  }
};

unsigned SmallestGroup(const Context& gpu) {
  const int major = gpu.gpu().major;
  return major >= 9 ? 8 : (major == 8 ? 4 : 2);
}

Split SplitInto(const Context& gpu, const CUdevResource& whole, unsigned most_groups,
                unsigned group_size) {
  const Driver& driver = gpu.driver();
  unsigned groups = 0;
  driver.DevSmResourceSplitByCount(nullptr, &groups, &whole, nullptr, 0, group_size);
  groups = std::min(groups, most_groups);
  std::vector<CUdevResource> pieces(groups);
  CUdevResource remainder{};
  driver.DevSmResourceSplitByCount(pieces.data(), &groups, &whole, &remainder, 0, group_size);
  pieces.resize(groups);
  if (remainder.type == CU_DEV_RESOURCE_TYPE_SM && remainder.sm.smCount > 0) {
    pieces.push_back(remainder);
  }
  return {std::move(pieces), groups};
}

// The size to split at if just one count is above 0, rounded as `plan` rounds it. NVIDIA advises
// that over merging small groups. It is 0 for several counts, or if the card forms no such group.
unsigned SoleSize(const Context& gpu, const CUdevResource& whole, std::span<const int> sm_counts) {
  if (std::ranges::count_if(sm_counts, [](int count) { return count > 0; }) != 1) return 0;
  const unsigned multiple = SmallestGroup(gpu);
  const unsigned size = (std::ranges::max(sm_counts) + multiple - 1) / multiple * multiple;
  if (size > whole.sm.smCount) return 0;
  const auto& split = gpu.driver().DevSmResourceSplitByCount;
  unsigned groups = 0;
  const CUresult result = split.Try(nullptr, &groups, &whole, nullptr, 0, size);
  if (result == CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION) return 0;
  split.Check(result);
  return groups > 0 ? size : 0;
}

// Into as many groups as there can be, which suits later calls too. Where that would strand the
// remainder, into those that `sm_counts` needs, so that the remainder is all the rest.
Split SplitFinely(const Context& gpu, const CUdevResource& whole, std::span<const int> sm_counts) {
  Split split = SplitInto(gpu, whole, UINT_MAX, SmallestGroup(gpu));
  if (split.pieces.size() == split.groups) return split;
  const auto& describe = gpu.driver().DevResourceGenerateDesc;
  CUdevResourceDesc joined = nullptr;
  const CUresult result = describe.Try(&joined, &split.pieces[split.groups - 1], 2);
  if (result == CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION) {
    split = SplitInto(gpu, whole, std::max(1U, split.GroupsFor(sm_counts)), SmallestGroup(gpu));
    split.remainder_stands_alone = true;
  } else {
    describe.Check(result);
  }
  return split;
}

int CountSms(const Split& split, const Pieces& pieces) {
  unsigned count = 0;
  for (const std::size_t piece : pieces) count += split.pieces[piece].sm.smCount;
  return static_cast<int>(count);
}

class Partition final : public Context {
 public:
  Partition(Context& gpu, std::shared_ptr<const Split> split, Pieces pieces)
      : Context(gpu, nullptr), split_(std::move(split)), pieces_(std::move(pieces)) {}
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;

  ~Partition() override {
    if (green_ == nullptr) return;
    const ContextScope scope(*this, std::nothrow);
    WaitForWork();
    driver().GreenCtxDestroy.Release(green_);
  }

  void Init() {
    std::vector<CUdevResource> resources;
    resources.reserve(pieces_.size());
    for (const std::size_t piece : pieces_) resources.push_back(split_->pieces[piece]);
    CUdevResourceDesc descriptor = nullptr;
    driver().DevResourceGenerateDesc(&descriptor, resources.data(), resources.size());
    CUgreenCtx green = nullptr;
    driver().GreenCtxCreate(&green, descriptor, gpu().device, CU_GREEN_CTX_DEFAULT_STREAM);
    green_ = green;
    CUcontext handle = nullptr;
    driver().CtxFromGreenCtx(&handle, green_);
    set_handle(handle);
  }

  // Unlike the pieces that it was made from, these can be split.
  CUdevResource ReadSms() const {
    CUdevResource sms{};
    driver().GreenCtxGetDevResource(green_, &sms, CU_DEV_RESOURCE_TYPE_SM);
    return sms;
  }

  const std::shared_ptr<const Split>& split() const noexcept { return split_; }
  const Pieces& pieces() const noexcept { return pieces_; }
  int sm_count() const noexcept override { return CountSms(*split_, pieces_); }

  CUstream CreateStream(int priority) const override {
    const ContextScope scope(*this);
    const std::lock_guard lock(mutex_);
    CUstream stream = nullptr;
    driver().GreenCtxStreamCreate(&stream, green_, CU_STREAM_NON_BLOCKING, priority);
    return stream;
  }

  CUevent CreateEvent(unsigned flags) const override {
    RefuseInForkedChild();
    const std::lock_guard lock(mutex_);
    return Context::CreateEvent(flags);
  }

 private:
  // Its streams are gone, but what they had queued is not.
  void WaitForWork() noexcept {
    std::optional<GpuEvent> end;
    bool is_recorded = false;
    WaitBeforeRelease([&] {
      if (!is_recorded) {
        end.emplace(primary().shared_from_this());
        driver().GreenCtxRecordEvent(green_, end->handle());
        is_recorded = true;
      }
      return end->IsDone();
    });
  }

  std::shared_ptr<const Split> split_;
  Pieces pieces_;
  CUgreenCtx green_ = nullptr;
  mutable std::mutex mutex_;  // a green context may be used by one thread at a time
};

struct Ledger {
  std::mutex mutex;
  std::vector<std::weak_ptr<Partition>> partitions;
};

// What earlier calls have left on a GPU.
struct Survivors {
  std::shared_ptr<const Split> split;  // the innermost that is in use
  Pieces taken;                        // of that split
  int sm_count = 0;
  std::vector<std::shared_ptr<Partition>> dormant;  // kept only by their recycled streams
};

int Depth(const Split& split) { return split.parent ? 1 + Depth(*split.parent->split()) : 0; }

Survivors FindSurvivors(const Ledger& ledger, const Context& gpu) {
  Survivors survivors;
  for (const auto& entry : ledger.partitions) {
    std::shared_ptr<Partition> partition = entry.lock();
    if (!partition || &partition->primary() != &gpu) continue;
    if (partition.use_count() - 1 <= StreamRegistry::Get().CountRecycled(*partition)) {
      survivors.dormant.push_back(std::move(partition));
      continue;
    }
    survivors.sm_count += partition->sm_count();
    if (!survivors.split || Depth(*partition->split()) > Depth(*survivors.split)) {
      survivors.split = partition->split();
      survivors.taken.clear();
    }
    if (partition->split() == survivors.split) {
      std::ranges::copy(partition->pieces(), std::back_inserter(survivors.taken));
    }
  }
  return survivors;
}

Pieces FreePieces(const Split& split, const Survivors& survivors) {
  Pieces free(split.pieces.size());
  std::iota(free.begin(), free.end(), 0);
  if (&split != survivors.split.get()) return free;
  std::erase_if(free, [&](auto piece) { return std::ranges::count(survivors.taken, piece) > 0; });
  return free;
}

// An earlier split is used again if it can be, or dormant partitions would pile up.
template <typename Matches>
std::shared_ptr<const Split> FindDormant(const Survivors& survivors, std::span<const int> sm_counts,
                                         const Matches& matches) {
  for (const auto& partition : survivors.dormant) {
    const Split& split = *partition->split();
    const bool suits = !split.remainder_stands_alone || split.groups == split.GroupsFor(sm_counts);
    if (suits && matches(split)) return partition->split();
  }
  return nullptr;
}

// A sized split has two pieces. While survivors hold one, the other is split in its turn.
std::shared_ptr<const Split> SplitBesideSurvivors(Context& gpu, const Survivors& survivors,
                                                  std::span<const int> sm_counts) {
  const Split& used = *survivors.split;
  const Pieces free = FreePieces(used, survivors);
  if (used.sized_at == 0 || std::cmp_less(CountSms(used, free), 2 * SmallestGroup(gpu))) {
    return survivors.split;
  }
  const auto is_of_free = [&](const Split& split) {
    return split.parent && split.parent->split() == survivors.split &&
           split.parent->pieces() == free;
  };
  if (auto earlier = FindDormant(survivors, sm_counts, is_of_free)) return earlier;
  const auto parent = std::make_shared<Partition>(gpu, survivors.split, free);
  parent->Init();
  Split split = SplitFinely(gpu, parent->ReadSms(), sm_counts);
  split.parent = parent;
  return std::make_shared<const Split>(std::move(split));
}

std::shared_ptr<const Split> SplitGpu(const Context& gpu, const Survivors& survivors,
                                      std::span<const int> sm_counts) {
  CUdevResource whole{};
  gpu.driver().DeviceGetDevResource(gpu.gpu().device, &whole, CU_DEV_RESOURCE_TYPE_SM);
  const unsigned size = SoleSize(gpu, whole, sm_counts);
  const auto is_alike = [&](const Split& split) { return !split.parent && split.sized_at == size; };
  if (auto earlier = FindDormant(survivors, sm_counts, is_alike)) return earlier;
  Split split = size > 0 ? SplitInto(gpu, whole, 1, size) : SplitFinely(gpu, whole, sm_counts);
  split.sized_at = size;
  return std::make_shared<const Split>(std::move(split));
}

[[noreturn]] void ThrowTooFewSms(const Context& gpu, const Survivors& survivors,
                                 std::span<const int> sm_counts) {
  std::string asked;
  for (const int count : sm_counts) {
    if (count > 0) asked += (asked.empty() ? "" : " + ") + std::to_string(count);
  }
  const bool has_sharers = std::ranges::count(sm_counts, 0) > 0;
  const std::string message = "GPU " + std::to_string(gpu.ordinal()) + " cannot give " + asked +
                              " SMs" +
                              (has_sharers ? " and leave some for its other devices" : "") +
                              ": it has " + std::to_string(gpu.sm_count()) +
                              ", granted in groups of " + std::to_string(SmallestGroup(gpu));
  if (!survivors.split) throw ConfigError(message);
  throw ConflictError(message + ", and " + std::to_string(survivors.sm_count) +
                      " still belong to streams, events or buffers of a closed Runtime. Drop "
                      "those first.");
}

// The pieces for each count; the zeros' entries are all the same.
std::vector<Pieces> DealPieces(const Context& gpu, const Split& split, const Survivors& survivors,
                               std::span<const int> sm_counts) {
  const Pieces free = FreePieces(split, survivors);
  std::vector<Pieces> dealt(sm_counts.size());
  auto next = free.begin();
  const auto deal_next = [&](Pieces& pieces) {
    if (next == free.end()) ThrowTooFewSms(gpu, survivors, sm_counts);
    if (*next == split.groups && split.remainder_stands_alone) pieces.clear();
    pieces.push_back(*next++);
  };
  for (std::size_t i = 0; i < dealt.size(); ++i) {
    while (CountSms(split, dealt[i]) < sm_counts[i]) deal_next(dealt[i]);
  }
  Pieces rest;
  for (Pieces& pieces : dealt) {
    if (!pieces.empty()) continue;
    while (rest.empty() || next != free.end()) deal_next(rest);
    pieces = rest;
  }
  return dealt;
}

}  // namespace

std::vector<std::shared_ptr<Context>> PartitionSms(Context& gpu, std::span<const int> sm_counts) {
  const Driver& driver = gpu.driver();
  if (driver.version() < kOldestVersion || !driver.GreenCtxStreamCreate) {
    throw DriverError("SM partitions need a driver with CUDA " + VersionText(kOldestVersion) +
                          " (release 555) or later, and this one has " +
                          VersionText(driver.version()) + ". Upgrade it, or leave out sms.",
                      CUDA_ERROR_NOT_SUPPORTED, "cuGreenCtxStreamCreate");
  }
  const ContextScope scope(gpu);
  static Ledger& ledger = *new Ledger;
  const std::lock_guard lock(ledger.mutex);
  std::erase_if(ledger.partitions, [](const auto& entry) { return entry.expired(); });

  Survivors survivors = FindSurvivors(ledger, gpu);
  const std::shared_ptr<const Split> split = survivors.split
                                                 ? SplitBesideSurvivors(gpu, survivors, sm_counts)
                                                 : SplitGpu(gpu, survivors, sm_counts);
  std::vector<std::shared_ptr<Partition>> usable = std::move(survivors.dormant);
  std::erase_if(usable, [&](const auto& partition) { return partition->split() != split; });
  std::vector<std::shared_ptr<Context>> contexts;
  for (const Pieces& pieces : DealPieces(gpu, *split, survivors, sm_counts)) {
    auto found = std::ranges::find(usable, pieces, &Partition::pieces);
    if (found == usable.end()) {
      found = usable.insert(usable.end(), std::make_shared<Partition>(gpu, split, pieces));
      (*found)->Init();
      ledger.partitions.push_back(*found);
    }
    contexts.push_back(*found);
  }
  return contexts;
}

}  // namespace gpustream
