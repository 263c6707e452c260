// Chunk bookkeeping in constant time. It deals in addresses, and knows nothing of CUDA or streams.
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

inline constexpr std::size_t kChunkAlignment = 256;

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
struct alignas(64) Chunk {
  std::size_t address = 0;
  std::size_t size = 0;
  Chunk* before = nullptr;  // neighbours in the arena
  Chunk* after = nullptr;
  Chunk* previous = nullptr;  // neighbours in a bin
  Chunk* next = nullptr;      // once it is taken, the next piece of a stitched chunk
  Lane* lane = nullptr;       // of the stream that it was allocated on; null unless it is live
  bool free = false;
  bool joined = false;             // a chunk may lie across its border with `before`
  bool has_uses = false;           // by other streams
  bool has_borrowed_uses = false;  // by ones that may be gone once it is freed
  bool swappable = false;          // it is of its device's second heap
  std::atomic<bool> lent = false;  // set without a lock

  std::size_t end() const noexcept { return address + size; }
  Range range() const noexcept { return {address, end()}; }
};

// Free chunks in bins by size, 32 bins to each power of two, with a bitmap of the bins in use.
class FreeList {
 public:
  void Insert(Chunk* chunk) noexcept {
    const unsigned bin = BinOf(chunk->size);
    chunk->previous = nullptr;
    chunk->next = bins_[bin];
    if (chunk->next != nullptr) chunk->next->previous = chunk;
    bins_[bin] = chunk;
    used_bins_[bin / 64] |= Bit(bin % 64);
    used_words_ |= Bit(bin / 64);
  }

  void Remove(Chunk* chunk) noexcept {
    if (chunk->next != nullptr) chunk->next->previous = chunk->previous;
    if (chunk->previous != nullptr) {
      chunk->previous->next = chunk->next;
      return;
    }
    const unsigned bin = BinOf(chunk->size);
    bins_[bin] = chunk->next;
    if (chunk->next != nullptr) return;
    used_bins_[bin / 64] &= ~Bit(bin % 64);
    if (used_bins_[bin / 64] == 0) used_words_ &= ~Bit(bin / 64);
  }

  // Nearly the best fit, or null. Programs repeat their sizes, so the size's own bin comes first,
  // although not every chunk in it is large enough.
  Chunk* FindFit(std::size_t size) const noexcept {
    unsigned bin = BinOf(size);
    Chunk* chunk = bins_[bin];
    for (int i = 0; chunk != nullptr && i < kProbes; ++i, chunk = chunk->next) {
      if (chunk->size >= size) return chunk;
    }
    bin = UsedBinFrom(bin + 1);
    if (bin == kNoBin) return nullptr;
    // If nothing fits well, small chunks that live long would scatter over the large holes and pin
    // their pages. So they gather at the low end.
    return bins_[bin]->size < kLooseFit * size ? bins_[bin] : LowestFrom(bin);
  }

  // The first chunk of `size` or more that `accept` takes, smaller bins first.
  template <typename Accept>
  Chunk* FindIf(std::size_t size, Accept&& accept) const {
    for (unsigned bin = UsedBinFrom(BinOf(size)); bin != kNoBin; bin = UsedBinFrom(bin + 1)) {
      for (Chunk* chunk = bins_[bin]; chunk != nullptr; chunk = chunk->next) {
        if (chunk->size >= size && accept(*chunk)) return chunk;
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
    const std::size_t units = size / kChunkAlignment;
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

  // It compares the first chunks of this used bin and of the next few. Walking the bits is faster
  // than UsedBinFrom, and this is the hottest loop of an allocation.
  Chunk* LowestFrom(unsigned bin) const noexcept {
    Chunk* lowest = bins_[bin];
    unsigned word = bin / 64;
    std::uint64_t bins = used_bins_[word] & BitsAbove(bin % 64);
    for (int i = 0; i < kProbes; ++i, bins &= bins - 1) {
      if (bins == 0) {
        const std::uint64_t words = used_words_ & BitsAbove(word);
        if (words == 0) break;
        word = std::countr_zero(words);
        bins = used_bins_[word];
      }
      Chunk* chunk = bins_[word * 64 + std::countr_zero(bins)];
      if (chunk->address < lowest->address) lowest = chunk;
    }
    return lowest;
  }

  std::uint64_t used_words_ = 0;
  std::array<std::uint64_t, kWords> used_bins_{};
  std::array<Chunk*, std::size_t{kWords} * 64> bins_{};
};

// The arena: chunks that tile all the memory that was appended, in that order. Free neighbours
// merge. The last chunk is in no bin while it is free: it is the tail, used only if no hole fits.
class Chunks {
 public:
  Chunks() noexcept {
    bottom_.after = &top_;
    top_.before = &bottom_;
  }
  Chunks(const Chunks&) = delete;
  Chunks& operator=(const Chunks&) = delete;

  Chunk* first() const noexcept { return bottom_.after; }
  Chunk* last() const noexcept { return top_.before; }
  const Chunk* top() const noexcept { return &top_; }
  Chunk* tail() const noexcept { return last()->free ? last() : nullptr; }

  // A free chunk that fits well, or null.
  Chunk* Find(std::size_t size) const noexcept {
    if (Chunk* hole = holes_.FindFit(size)) return hole;
    return last()->free && last()->size >= size ? last() : nullptr;
  }

  // The first free chunk of `size` or more that `accept` takes: small holes first, the tail last.
  template <typename Accept>
  Chunk* FindIf(std::size_t size, Accept&& accept) const {
    if (Chunk* hole = holes_.FindIf(size, accept)) return hole;
    return last()->free && last()->size >= size && accept(*last()) ? last() : nullptr;
  }

  // Allocates ahead, so that this many calls of Take or Append cannot fail.
  void Reserve(std::size_t calls = 1) {
    while (unused_count_ < 2 * calls) Recycle(&storage_.emplace_back());
  }

  // Takes part of a free chunk. What lies before the part is still `hole` afterwards.
  [[gnu::always_inline]] Chunk* Take(Chunk* hole, Range part) noexcept {
    Unlink(hole);
    Chunk* chunk = hole;
    if (hole->address != part.begin) [[unlikely]] {
      chunk = Split(hole, part.begin - hole->address);
      Link(hole);
    }
    if (chunk->size != part.size()) Link(Split(chunk, part.size()));
    chunk->free = false;
    chunk->next = nullptr;
    return chunk;
  }

  // Frees a chunk, and returns it as merged.
  [[gnu::always_inline]] Chunk* Put(Chunk* chunk) noexcept {
    if (Chunk* after = chunk->after; after->free && after->joined) {
      Unlink(after);
      Absorb(chunk, after);
    }
    if (Chunk* before = chunk->before; before->free && chunk->joined) {
      holes_.Remove(before);
      Absorb(before, chunk);
      chunk = before;
    }
    chunk->free = true;
    Link(chunk);
    return chunk;
  }

  // Adds free memory. It may be `joined` only if it begins where the last chunk ends.
  void Append(Range range, bool joined) noexcept {
    Chunk* before = last();
    Chunk* chunk = Split(before, before->size);
    if (before->free) holes_.Insert(before);
    chunk->address = range.begin;
    chunk->size = range.size();
    chunk->joined = joined;
    Put(chunk);
  }

  // Forgets the memory of a taken chunk.
  void Remove(Chunk* chunk) noexcept {
    Chunk* before = chunk->before;
    if (before->free) Unlink(before);
    before->after = chunk->after;
    before->after->before = before;
    before->after->joined = false;
    if (before->free) Link(before);
    Recycle(chunk);
  }

 private:
  void Link(Chunk* chunk) noexcept {
    if (chunk->after != &top_) holes_.Insert(chunk);
  }
  void Unlink(Chunk* chunk) noexcept {
    if (chunk->after != &top_) holes_.Remove(chunk);
  }

  // Returns what lies past `size` as a free chunk that is in no bin yet.
  Chunk* Split(Chunk* chunk, std::size_t size) noexcept {
    Chunk* rest = unused_;
    unused_ = rest->next;
    --unused_count_;
    rest->address = chunk->address + size;
    rest->size = chunk->size - size;
    rest->before = chunk;
    rest->after = chunk->after;
    rest->free = true;
    rest->joined = true;
    chunk->size = size;
    chunk->after->before = rest;
    chunk->after = rest;
    return rest;
  }

  void Absorb(Chunk* chunk, Chunk* after) noexcept {
    chunk->size += after->size;
    chunk->after = after->after;
    chunk->after->before = chunk;
    Recycle(after);
  }

  void Recycle(Chunk* record) noexcept {
    record->next = unused_;
    unused_ = record;
    ++unused_count_;
  }

  Chunk bottom_;  // sentinels, never free
  Chunk top_;
  FreeList holes_;
  Chunk* unused_ = nullptr;
  std::size_t unused_count_ = 0;
  std::deque<Chunk> storage_;
};

}  // namespace gpustream
