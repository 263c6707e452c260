// Block bookkeeping against a map of the live ranges.
#include "memory/blocks.hpp"

#include <map>
#include <random>
#include <set>
#include <vector>

#include "check.hpp"

namespace gpustream::test {
namespace {

constexpr std::size_t kUnit = kBlockAlignment;

Block* Take(Blocks& blocks, std::size_t size) {
  blocks.Reserve();
  Block* hole = blocks.Find(size);
  return hole == nullptr ? nullptr : blocks.Take(hole, {hole->address, hole->address + size});
}

void Append(Blocks& blocks, Range range, bool joined) {
  blocks.Reserve();
  blocks.Append(range, joined);
}

void TestAHoleIsPreferredToTheTailAndTheSmallestFitToALargerOne() {
  Blocks blocks;
  Append(blocks, {0, 40 * kUnit}, false);
  std::vector<Block*> holes;
  for (const std::size_t units : {12, 5, 7}) {
    holes.push_back(Take(blocks, units * kUnit));
    Take(blocks, kUnit);
  }
  for (Block* hole : holes) blocks.Put(hole);
  Expect(Take(blocks, 6 * kUnit)->address == 19 * kUnit);
  Expect(Take(blocks, 5 * kUnit)->address == 13 * kUnit);
  Expect(Take(blocks, 13 * kUnit)->address == 27 * kUnit);
}

void TestNoBlockLiesAcrossMemoryThatIsNotJoined() {
  Blocks blocks;
  Append(blocks, {0, kUnit}, false);
  Append(blocks, {kUnit, 2 * kUnit}, false);
  Expect(Take(blocks, 2 * kUnit) == nullptr);
  Append(blocks, {2 * kUnit, 3 * kUnit}, true);
  Expect(Take(blocks, 2 * kUnit)->address == kUnit);
}

void TestAHoleOfAnySizeIsFoundAgain() {
  for (std::size_t size = kUnit; size <= std::size_t{1} << 60;
       size = RoundUp(size * 3 / 2, kUnit)) {
    Blocks blocks;
    Append(blocks, {0, size + kUnit}, false);
    Block* hole = Take(blocks, size);
    Take(blocks, kUnit);
    blocks.Put(hole);
    Expect(blocks.Find(size) == hole && blocks.Find(kUnit) == hole);
    Expect(blocks.Find(size + kUnit) == nullptr);
  }
}

// The blocks tile the memory, the taken ones are the model's, and every free one can be found.
void ExpectConsistent(const Blocks& blocks, const std::map<Block*, Range>& live,
                      std::size_t arena_bytes) {
  std::set<const Block*> listed;
  blocks.FindIf(kUnit, [&](const Block& block) {
    Expect(listed.insert(&block).second);
    return false;
  });
  std::size_t bytes = 0;
  std::size_t taken = 0;
  for (Block* block = blocks.first(); block != blocks.top(); block = block->after) {
    Expect(block->size > 0 && block->after->before == block);
    Expect(block->joined ? block->address == block->before->end()
                         : block->address >= block->before->end());
    bytes += block->size;
    Expect(listed.erase(block) == (block->free ? 1 : 0));
    if (block->free) {
      Expect(!block->joined || !block->before->free, "holes did not merge");
    } else {
      Expect(live.at(block) == block->range());
      ++taken;
    }
  }
  Expect(bytes == arena_bytes && taken == live.size() && listed.empty());
}

void TestRandomUse(int seed) {
  std::mt19937_64 random(seed);
  Blocks blocks;
  std::map<Block*, Range> live;
  std::vector<Block*> order;
  std::size_t arena_bytes = 0;
  for (int step = 0; step < 1000; ++step) {
    const std::size_t size = kUnit * (1 + random() % (std::size_t{1} << random() % 24));
    Block* hole = blocks.Find(size);
    if (hole == nullptr) {
      const std::size_t end = blocks.last()->end();
      Append(blocks, {end, end + size}, end > 0 && random() % 4 != 0);
      arena_bytes += size;
    } else if (random() % 100 >= order.size()) {
      const std::size_t skipped = random() % 8 == 0 ? RoundDown((hole->size - size) / 2, kUnit) : 0;
      const Range part{hole->address + skipped, hole->address + skipped + size};
      blocks.Reserve();
      order.push_back(blocks.Take(hole, part));
      live[order.back()] = part;
    } else {
      std::swap(order[random() % order.size()], order.back());
      live.erase(order.back());
      if (random() % 16 == 0) {
        arena_bytes -= order.back()->size;
        blocks.Remove(order.back());
      } else {
        blocks.Put(order.back());
      }
      order.pop_back();
    }
    if (step % 10 == 0) ExpectConsistent(blocks, live, arena_bytes);
  }
  for (Block* block : order) blocks.Put(block);
  ExpectConsistent(blocks, {}, arena_bytes);
}

}  // namespace
}  // namespace gpustream::test

int main(int count, char** arguments) {
  using namespace gpustream::test;
  return Main(count, arguments, [](const Host& host) {
    TestAHoleIsPreferredToTheTailAndTheSmallestFitToALargerOne();
    TestNoBlockLiesAcrossMemoryThatIsNotJoined();
    TestAHoleOfAnySizeIsFoundAgain();
    for (int seed = 0; seed < 5 * host.rounds; ++seed) TestRandomUse(seed);
  });
}
