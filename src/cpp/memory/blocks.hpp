// Block bookkeeping in constant time. It deals in addresses, and knows nothing of CUDA or streams.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <compare>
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
  void Span(Range other) noexcept {
    *this = {std::min(begin, other.begin), std::max(end, other.end)};
  }
  auto operator<=>(const Range&) const = default;
};

inline constexpr Range kNoRange{SIZE_MAX, 0};  // Span makes it the other range

class Lane;

// One cache line.
struct alignas(64) Block {
  std::size_t address = 0;
  std::size_t size = 0;
  Block* before = nullptr;  // neighbours in the arena
  Block* after = nullptr;
  Block* previous = nullptr;  // neighbours in a bin
  Block* next = nullptr;      // once it is taken, the next piece of a stitched block
  Lane* lane = nullptr;       // of the stream that it was allocated on; null unless it is live
  bool free = false;
  bool joined = false;             // a block may lie across its border with `before`
  bool has_uses = false;           // by other streams
  bool has_borrowed_uses = false;  // by ones that may be gone once it is freed
  std::atomic<bool> lent = false;  // set without a lock

  std::size_t end() const noexcept { return address + size; }
  Range range() const noexcept { return {address, end()}; }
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
      if (block->address < lowest->address) lowest = block;
    }
    return lowest;
  }

  std::uint64_t used_words_ = 0;
  std::array<std::uint64_t, kWords> used_bins_{};
  std::array<Block*, std::size_t{kWords} * 64> bins_{};
};

// The arena: blocks that tile all the memory that was appended, in that order. Free neighbours
// merge. The last block is in no bin while it is free: it is the tail, used only if no hole fits.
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
  Block* tail() const noexcept { return last()->free ? last() : nullptr; }

  // A free block that fits well, or null.
  Block* Find(std::size_t size) const noexcept {
    if (Block* hole = holes_.FindFit(size)) return hole;
    return last()->free && last()->size >= size ? last() : nullptr;
  }

  // The first free block of `size` or more that `accept` takes: small holes first, the tail last.
  template <typename Accept>
  Block* FindIf(std::size_t size, Accept&& accept) const {
    if (Block* hole = holes_.FindIf(size, accept)) return hole;
    return last()->free && last()->size >= size && accept(*last()) ? last() : nullptr;
  }

  // Afterwards so many calls of Take or Append cannot fail.
  void Reserve(std::size_t calls = 1) {
    while (unused_count_ < 2 * calls) Recycle(&storage_.emplace_back());
  }

  // Takes part of a free block. What lies before the part is still `hole` afterwards.
  [[gnu::always_inline]] Block* Take(Block* hole, Range part) noexcept {
    Unlink(hole);
    Block* block = hole;
    if (hole->address != part.begin) [[unlikely]] {
      block = Split(hole, part.begin - hole->address);
      Link(hole);
    }
    if (block->size != part.size()) Link(Split(block, part.size()));
    block->free = false;
    block->next = nullptr;
    return block;
  }

  // Frees a block, and returns it as merged.
  [[gnu::always_inline]] Block* Put(Block* block) noexcept {
    if (Block* after = block->after; after->free && after->joined) {
      Unlink(after);
      Absorb(block, after);
    }
    if (Block* before = block->before; before->free && block->joined) {
      holes_.Remove(before);
      Absorb(before, block);
      block = before;
    }
    block->free = true;
    Link(block);
    return block;
  }

  // Adds free memory. It may be `joined` only if it begins where the last block ends.
  void Append(Range range, bool joined) noexcept {
    Block* before = last();
    Block* block = Split(before, before->size);
    if (before->free) holes_.Insert(before);
    block->address = range.begin;
    block->size = range.size();
    block->joined = joined;
    Put(block);
  }

  // Forgets the memory of a taken block.
  void Remove(Block* block) noexcept {
    Block* before = block->before;
    if (before->free) Unlink(before);
    before->after = block->after;
    before->after->before = before;
    before->after->joined = false;
    if (before->free) Link(before);
    Recycle(block);
  }

 private:
  void Link(Block* block) noexcept {
    if (block->after != &top_) holes_.Insert(block);
  }
  void Unlink(Block* block) noexcept {
    if (block->after != &top_) holes_.Remove(block);
  }

  // Returns what lies past `size` as a free block that is in no bin yet.
  Block* Split(Block* block, std::size_t size) noexcept {
    Block* rest = unused_;
    unused_ = rest->next;
    --unused_count_;
    rest->address = block->address + size;
    rest->size = block->size - size;
    rest->before = block;
    rest->after = block->after;
    rest->free = true;
    rest->joined = true;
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
  FreeList holes_;
  Block* unused_ = nullptr;
  std::size_t unused_count_ = 0;
  std::deque<Block> storage_;
};

}  // namespace gpustream
