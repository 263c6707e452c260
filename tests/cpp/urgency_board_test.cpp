// Urgency between two boards, as between two processes, from several threads for the sanitizers.
#include "stream/urgency_board.hpp"

#include <fcntl.h>

#include <cstdlib>
#include <filesystem>
#include <future>
#include <string>

#include "check.hpp"
#include "kernels/kernels.hpp"
#include "stream/pacer.hpp"
#include "stream/wait.hpp"

namespace gpustream::test {
namespace {

void HeldWorkShowsUntilItHasRun(const Host& host) {
  std::string path = std::filesystem::temp_directory_path() / "boardXXXXXX";
  Expect(mkdtemp(path.data()) != nullptr, "there is no temporary folder");
  const UnsharedFile folder(AT_FDCWD, path, O_RDONLY);
  std::filesystem::remove(path);  // its locks work for as long as it is open

  const std::shared_ptr<UrgencyBoard> ours = UrgencyBoard::Open(7);
  const std::shared_ptr<UrgencyBoard> theirs = UrgencyBoard::Open(7);
  ours->MoveTo(folder.descriptor());
  theirs->MoveTo(folder.descriptor());

  const std::shared_ptr<Context> gpu = Context::OfGpu(host.driver, 0);
  const Kernels kernels(gpu);
  const auto streams = std::make_shared<StreamSet>(gpu);
  const std::shared_ptr<GpuStream> stream = streams->Create(0);
  const std::shared_ptr<Pacer> pacer = std::make_shared<PacerGroup>()->Add(streams, 0);
  pacer->Join(ours, 3);
  Expect(theirs->HasMemberAbove(4) && !theirs->HasMemberAbove(3), "the member's rank is wrong");

  const auto requests = [&] {
    for (int i = 0; i < 100; ++i) {
      pacer->BeginUrgent();
      kernels.Spin(*stream, 1, std::chrono::nanoseconds(1));
      pacer->EndUrgent();
    }
  };
  for (int round = 0; round < 5 * host.rounds; ++round) {
    host.sim.hold(stream->handle());
    auto other_thread = std::async(std::launch::async, requests);
    requests();
    other_thread.get();
    WaitUntil([&] { return theirs->HasUrgentWorkAbove(4); });  // a pause may let it lapse
    Expect(!theirs->HasUrgentWorkAbove(3), "it holds back its own rank");
    Expect(!ours->HasUrgentWorkAbove(4), "it holds back its own process");
    host.sim.release(stream->handle());
    WaitUntil([&] { return !theirs->HasUrgentWorkAbove(4); });
  }

  auto during_close = std::async(std::launch::async, requests);
  ours->Close();
  during_close.get();
  Expect(!theirs->HasUrgentWorkAbove(4) && !theirs->HasMemberAbove(4), "a closed board shows");
  streams->Synchronize();
}

}  // namespace
}  // namespace gpustream::test

int main(int count, char** arguments) {
  using namespace gpustream::test;
  return Main(count, arguments, HeldWorkShowsUntilItHasRun);
}
