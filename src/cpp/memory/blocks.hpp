// Block bookkeeping in constant time. It deals in offsets and knows nothing of CUDA.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <deque>

namespace gpustream {

inline constexpr std::size_t kBlockAlignment = 256;

constexpr std::size_t RoundDown(std::size_t value, std::size_t unit) { return value / unit * unit; }
constexpr std::size_t RoundUp(std::size_t value, std::size_t unit) {
  return RoundDown(value + unit - 1, unit);
}

struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  std::size_t size() const noexcept { return end - begin; }
  bool Overlaps(Range other) const noexcept { return begin < other.end && other.begin < end; }
};

class FreeList;

// One cache line.
struct alignas(64) Block {
  std::size_t offset = 0;
  std::size_t size = 0;
  Block* before = nullptr;  // neighbours by offset
  Block* after = nullptr;
  Block* previous = nullptr;  // neighbours in a bin
  Block* next = nullptr;
  FreeList* owner = nullptr;
  std::uint64_t epoch : 40 = 0;  // when it was freed, on its owner's clock
  bool free = false;
  std::uint8_t marks = 0;          // the user's own, cleared by Take
  std::atomic<bool> lent = false;  // the same, but set without a lock

  std::size_t end() const noexcept { return offset + size; }
  Range range() const noexcept { return {offset, end()}; }
};

// Free blocks in bins by size, 32 bins to each power of two, with a bitmap of the bins in use.
class FreeList {
 public:
  void Insert(Block* block) noexcept {
    const unsigned bin = BinOf(block->size);
    block->previous = nullptr;
    block->next = bins_[bin];
    if (block->next != nullptr) block->next->previous = block;
    bins_[bin] = block;
    used_bins_[bin / 64] |= Bit(bin % 64);
    used_words_ |= Bit(bin / 64);
  }

  void Remove(Block* block) noexcept {
    if (block->next != nullptr) block->next->previous = block->previous;
    if (block->previous != nullptr) {
      block->previous->next = block->next;
      return;
    }
    const unsigned bin = BinOf(block->size);
    bins_[bin] = block->next;
    if (block->next != nullptr) return;
    used_bins_[bin / 64] &= ~Bit(bin % 64);
    if (used_bins_[bin / 64] == 0) used_words_ &= ~Bit(bin / 64);
  }

  // Nearly the best fit, or null. Programs repeat their sizes, so the size's own bin comes first,
  // although not every block in it is large enough.
  Block* FindFit(std::size_t size) const noexcept {
    unsigned bin = BinOf(size);
    Block* block = bins_[bin];
    for (int i = 0; block != nullptr && i < kProbes; ++i, block = block->next) {
      if (block->size >= size) return block;
    }
    bin = UsedBinFrom(bin + 1);
    if (bin == kNoBin) return nullptr;
    // If nothing fits well, small blocks that live long would scatter over the large holes and pin
    // their pages. So they gather at the low end.
    return bins_[bin]->size < kLooseFit * size ? bins_[bin] : LowestFrom(bin);
  }

  // The first block of `size` or more that `accept` takes, smaller bins first.
  template <typename Accept>
  Block* FindIf(std::size_t size, Accept&& accept) const {
    for (unsigned bin = UsedBinFrom(BinOf(size)); bin != kNoBin; bin = UsedBinFrom(bin + 1)) {
      for (Block* block = bins_[bin]; block != nullptr; block = block->next) {
        if (block->size >= size && accept(*block)) return block;
      }
    }
    return nullptr;
  }

 private:
  static constexpr int kStepBits = 5;
  static constexpr int kProbes = 8;
  static constexpr std::size_t kLooseFit = 8;
  static constexpr unsigned kWords = 27;  // enough for any 64-bit size
  static constexpr unsigned kNoBin = kWords * 64;

  static constexpr std::uint64_t Bit(unsigned index) { return std::uint64_t{1} << index; }
  static constexpr std::uint64_t BitsAbove(unsigned index) { return ~std::uint64_t{1} << index; }

  // Like a floating-point number: an exponent, then the leading bits.
  static unsigned BinOf(std::size_t size) noexcept {
    const std::size_t units = size / kBlockAlignment;
    const unsigned shift = std::bit_width(units | Bit(kStepBits)) - 1 - kStepBits;
    return (shift << kStepBits) + (units >> shift);
  }

  unsigned UsedBinFrom(unsigned bin) const noexcept {
    if (const std::uint64_t bins = used_bins_[bin / 64] >> (bin % 64)) {
      return bin + std::countr_zero(bins);
    }
    const std::uint64_t words = used_words_ & BitsAbove(bin / 64);
    if (words == 0) return kNoBin;
    const unsigned word = std::countr_zero(words);
    return word * 64 + std::countr_zero(used_bins_[word]);
  }

  // Of the first blocks of this used bin and the next few. Walking the bits is faster than
  // UsedBinFrom, and this is the hottest loop of an allocation.
  Block* LowestFrom(unsigned bin) const noexcept {
    Block* lowest = bins_[bin];
    unsigned word = bin / 64;
    std::uint64_t bins = used_bins_[word] & BitsAbove(bin % 64);
    for (int i = 0; i < kProbes; ++i, bins &= bins - 1) {
      if (bins == 0) {
        const std::uint64_t words = used_words_ & BitsAbove(word);
        if (words == 0) break;
        word = std::countr_zero(words);
        bins = used_bins_[word];
      }
      Block* block = bins_[word * 64 + std::countr_zero(bins)];
      if (block->offset < lowest->offset) lowest = block;
    }
    return lowest;
  }

  std::uint64_t used_words_ = 0;
  std::array<std::uint64_t, kWords> used_bins_{};
  std::array<Block*, std::size_t{kWords} * 64> bins_{};
};

// Where a block could go: in a free block, or in the tail if `hole` is null.
struct Spot {
  Block* hole = nullptr;
  std::size_t offset = 0;
};

// The blocks that tile an endless range from offset 0 up to the top, above which none ever was.
// Free neighbours merge if they have one owner. The last block is in no bin while it is free: with
// all above it, it is its owner's tail, which is used only if no hole fits.
class Blocks {
 public:
  Blocks() noexcept {
    bottom_.after = &top_;
    top_.before = &bottom_;
  }
  Blocks(const Blocks&) = delete;
  Blocks& operator=(const Blocks&) = delete;

  Block* first() const noexcept { return bottom_.after; }
  Block* last() const noexcept { return top_.before; }
  const Block* top() const noexcept { return &top_; }

  Spot Tail(const FreeList& owner) const noexcept {
    return {nullptr, IsFreeIn(last(), owner) ? last()->offset : top_.offset};
  }

  Spot Find(const FreeList& owner, std::size_t size) const noexcept {
    Block* hole = owner.FindFit(size);
    return hole != nullptr ? Spot{hole, hole->offset} : Tail(owner);
  }

  // Call before Take, which then cannot fail.
  void Reserve() {
    while (unused_count_ < 3) Recycle(&storage_.emplace_back());
  }

  Block* Take(FreeList& owner, Spot spot, std::size_t size) noexcept {
    Block* block = spot.hole;
    if (block != nullptr) {
      owner.Remove(block);
    } else {
      block = ExtendTail(owner, spot.offset + size);
    }
    if (block->offset != spot.offset) [[unlikely]] {
      Block* skipped = block;
      block = Split(skipped, spot.offset - skipped->offset);
      Link(skipped);
    }
    if (block->size != size) Link(Split(block, size));
    block->free = false;
    block->marks = 0;
    block->lent.store(false, std::memory_order_relaxed);
    return block;
  }

  // Frees a block into its owner's list. Returns it as merged, with the latest epoch of its parts.
  Block* Put(Block* block, std::uint64_t epoch) noexcept {
    FreeList& owner = *block->owner;
    if (Block* after = block->after; IsFreeIn(after, owner)) {
      Unlink(after);
      epoch = std::max<std::uint64_t>(epoch, after->epoch);
      Absorb(block, after);
    }
    if (Block* before = block->before; IsFreeIn(before, owner)) {
      owner.Remove(before);
      epoch = std::max<std::uint64_t>(epoch, before->epoch);
      Absorb(before, block);
      block = before;
    }
    block->free = true;
    block->epoch = epoch;
    Link(block);
    return block;
  }

  // Gives a free block, or its first `size` bytes after Reserve, to another owner.
  Block* Transfer(Block* block, FreeList& owner, std::uint64_t epoch,
                  std::size_t size = SIZE_MAX) noexcept {
    Unlink(block);
    if (block->size > size) Link(Split(block, size));
    block->owner = &owner;
    return Put(block, epoch);
  }

  void TransferAll(FreeList& from, FreeList& to, std::uint64_t epoch) noexcept {
    while (Block* block = from.FindFit(kBlockAlignment)) Transfer(block, to, epoch);
    if (IsFreeIn(last(), from)) Transfer(last(), to, epoch);
  }

 private:
  static bool IsFreeIn(const Block* block, const FreeList& owner) noexcept {
    return block->free && block->owner == &owner;
  }

  void Link(Block* block) noexcept {
    if (block->after != &top_) block->owner->Insert(block);
  }
  void Unlink(Block* block) noexcept {
    if (block->after != &top_) block->owner->Remove(block);
  }

  // Returns a free last block of `owner` that reaches `end`.
  Block* ExtendTail(FreeList& owner, std::size_t end) noexcept {
    Block* block = last();
    if (!IsFreeIn(block, owner)) {
      if (block->free) block->owner->Insert(block);
      block = Split(block, block->size);
      block->owner = &owner;
      block->epoch = 0;
    }
    top_.offset = std::max(top_.offset, end);
    block->size = top_.offset - block->offset;
    return block;
  }

  // Returns what lies past `size` as a free block that is in no bin yet.
  Block* Split(Block* block, std::size_t size) noexcept {
    Block* rest = unused_;
    unused_ = rest->next;
    --unused_count_;
    rest->offset = block->offset + size;
    rest->size = block->size - size;
    rest->before = block;
    rest->after = block->after;
    rest->owner = block->owner;
    rest->epoch = block->epoch;
    rest->free = true;
    block->size = size;
    block->after->before = rest;
    block->after = rest;
    return rest;
  }

  void Absorb(Block* block, Block* after) noexcept {
    block->size += after->size;
    block->after = after->after;
    block->after->before = block;
    Recycle(after);
  }

  void Recycle(Block* record) noexcept {
    record->next = unused_;
    unused_ = record;
    ++unused_count_;
  }

  Block bottom_;  // sentinels, never free
  Block top_;
  Block* unused_ = nullptr;
  std::size_t unused_count_ = 0;
  std::deque<Block> storage_;
};

}  // namespace gpustream
