#include "preload/process.hpp"

#include <pthread.h>

#include <cstdlib>
#include <memory>

#include "preload/caches.hpp"

namespace gpustream::preload {
namespace {

// Decided once, since a program that edits its environment does that for its children.
enum class Membership : std::uint8_t { kUnknown, kInside, kOutside };
constinit std::atomic<Membership> membership = Membership::kUnknown;

[[gnu::constructor]] void JoinTheJob() {
  if (!Process::IsInJob()) return;
  ThePage();
  pthread_atfork(nullptr, nullptr, Process::ForgetInChild);
}

}  // namespace

bool Process::IsInJob() {
  if (membership == Membership::kUnknown) {
    const char* name = std::getenv(kJobVariable);
    membership = name != nullptr && *name != 0 ? Membership::kInside : Membership::kOutside;
  }
  return membership == Membership::kInside;
}

Process* Process::Make() {
  if (!IsInJob()) return nullptr;
  auto made = std::make_unique<Process>();
  Process* first = nullptr;
  return current_.compare_exchange_strong(first, made.get()) ? made.release() : first;
}

void Process::ForgetInChild() {
  current_ = nullptr;
  ResetCachesInChild();
}

void Process::StopThreadsAtExit() {
  std::atexit([] {
    Process* process = current_;
    if (process == nullptr) return;
    process->pacing.StopWatching();
    // An answer may be waiting for Python's lock, which the thread that exits may hold.
    const std::unique_lock lock(process->answering_, std::chrono::seconds(1));
    process->is_exiting_ = true;
  });
}

std::string Process::Answer(const std::string& question) {
  const std::lock_guard lock(answering_);
  if (is_exiting_) return {};
  const std::string rest = question.substr(question.find(' ') + 1);
  if (question.starts_with("free ")) return account.ReadFreeBytes(rest);
  if (question.starts_with("say ")) Say(rest);
  if (question == "empty" && !pacing.HasCapture()) {
    const RelaxedCapture relaxed;  // for a capture that begins meanwhile
    account.ForEachAdmitted([](Card& card) { EmptyCaches(card.device); });
    pools.Trim();
  }
  pools.Recount();
  return {};
}

CUresult Process::ReportMemory(Call call, std::size_t* free_bytes, std::size_t* total_bytes) {
  if (const CUresult result = pools.RecountAfter(call)) return result;
  account.ReportFree(CurrentDevice(), free_bytes);
  account.ReportTotal(CurrentDevice(), total_bytes);
  return CUDA_SUCCESS;
}

CUresult Process::ReportTotal(Call call, std::size_t* total_bytes, CUdevice device) {
  if (const CUresult result = call()) return result;
  account.ReportTotal(device, total_bytes);
  return CUDA_SUCCESS;
}

CUresult Process::DestroyStream(Call call, CUstream stream) {
  pacing.Forget(stream);
  return call();
}

CUresult Process::DestroyContext(Call call, CUcontext context) {
  pacing.Forget(context);
  if (const CUresult result = call()) return result;
  allocations.NoteContextEnded(context);
  return CUDA_SUCCESS;
}

CUresult Process::ResetPrimaryContext(Call call, CUdevice device) {
  return DestroyContext(call, PrimaryContext(device));
}

CUresult Process::ReleasePrimaryContext(Call call, CUdevice device) {
  CUcontext context = PrimaryContext(device);
  pacing.Forget(context);
  if (const CUresult result = call()) return result;
  if (PrimaryContext(device) == nullptr) allocations.NoteContextEnded(context);
  return CUDA_SUCCESS;
}

}  // namespace gpustream::preload

// For gpustream's core and its Python layer.
#pragma GCC visibility push(default)
extern "C" {
using namespace gpustream::preload;

void* gpustream_unwrapped_dlsym(void* library, const char* symbol) {
  return NextDlsym()(library, symbol);
}

void gpustream_pace_no_launches() {
  if (Process* process = Process::Current()) process->pacing.StopGivingWay();
}

void gpustream_add_cache(const char* locked_in, EmptyCache empty) { AddCache(locked_in, empty); }

void gpustream_forget_caches() { ForgetCaches(); }

// Both give text that lasts until this thread's next call. A reply starts with + or -.
const char* gpustream_take_refusal() {
  static thread_local std::string text;
  Process* process = Process::Current();
  return (text = process != nullptr ? process->account.TakeRefusal() : "").c_str();
}

const char* gpustream_ask(const char* request) {
  static thread_local std::string text;
  Process* process = Process::Current();
  if (process == nullptr) return "-this process was not started by `gpustream run`";
  const Keeper::Reply reply = process->account.keeper().Ask(request);
  return (text = (reply.is_yes ? "+" : "-") + reply.text).c_str();
}
}
#pragma GCC visibility pop
