// The host as variables describe it, for clients that do not know the control interface.
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <sstream>

#include "sim/host.hpp"

namespace gpustream::sim {
namespace {

constexpr const char* kOneH100 = "85017493504 84472233984 132 9.0 -5 NVIDIA H100 80GB HBM3";

const char* Variable(const char* name) {
  return std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
}

[[noreturn]] void RefuseSetting(const char* message) {
  std::fprintf(stderr, "%s\n", message);  // such a client cannot ask for violations
  Misuse(CUDA_ERROR_INVALID_VALUE, message);
}

bool DescribeCards(Host& host, const char* setting) {
  std::istringstream entries(setting);
  std::deque<std::string> names;
  std::vector<GpustreamSimGpu> gpus;
  for (std::string entry; std::getline(entries, entry, ';');) {
    GpustreamSimGpu& gpu = gpus.emplace_back();
    std::istringstream fields(entry);
    char point = 0;
    fields >> gpu.total_bytes >> gpu.free_bytes >> gpu.sm_count >> gpu.major >> point >>
        gpu.minor >> gpu.greatest_priority >> std::ws;
    if (!std::getline(fields, names.emplace_back()) || point != '.') return false;
    gpu.name = names.back().c_str();
  }
  return host.Configure(gpus);
}

// Processes that name one folder, by whatever path, see the same UUIDs and each other's memory.
bool ShareCards(Host& host, const std::string& folder) {
  struct stat identity{};
  if (stat(folder.c_str(), &identity) != 0) return false;
  std::mt19937_64 random(identity.st_ino ^ (identity.st_dev << 32));
  for (Gpu& gpu : host.gpus) {
    for (unsigned char& byte : gpu.description.uuid) byte = static_cast<unsigned char>(random());
    if (!gpu.neighbours.Join(folder + "/gpu" + std::to_string(gpu.ordinal))) return false;
  }
  return true;
}

std::string UuidText(const Gpu& gpu) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text = "GPU";
  for (std::size_t index = 0; const unsigned char byte : gpu.description.uuid) {
    if (index == 0 || (index >= 4 && index <= 10 && index % 2 == 0)) text += '-';
    text += {kDigits[byte / 16], kDigits[byte % 16]};
    ++index;
  }
  return text;
}

// Keeps the cards that `mask` names by index or UUID, in its order, up to its first bad entry.
void HideCards(Host& host, const char* mask) {
  std::vector<int> shown;
  std::istringstream entries(mask);
  for (std::string entry; std::getline(entries >> std::ws, entry, ',');) {
    const auto is_named = [&](const Gpu& gpu) {
      return entry == std::to_string(gpu.ordinal) ||
             (entry.starts_with("GPU-") && UuidText(gpu).starts_with(entry));
    };
    if (std::ranges::count_if(host.gpus, is_named) != 1) break;
    const int ordinal = std::ranges::find_if(host.gpus, is_named)->ordinal;
    if (std::ranges::count(shown, ordinal) > 0) {
      shown.clear();  // a card that is named twice hides them all
      break;
    }
    shown.push_back(ordinal);
  }
  std::deque<Gpu> all = std::exchange(host.gpus, {});
  for (const int ordinal : shown) {
    host.gpus.push_back(std::move(all[ordinal]));
    host.gpus.back().ordinal = static_cast<int>(host.gpus.size()) - 1;
  }
}

}  // namespace

void Host::ConfigureFromEnvironment() {
  const char* cards = Variable("GPUSTREAM_SIM_GPUS");
  if (!DescribeCards(*this, cards != nullptr ? cards : kOneH100)) {
    RefuseSetting(
        "GPUSTREAM_SIM_GPUS must be entries of 'TOTAL_BYTES FREE_BYTES SMS MAJOR.MINOR "
        "GREATEST_PRIORITY NAME', with ';' between them");
  }
  if (const char* folder = Variable("GPUSTREAM_SIM_HOST"); folder && !ShareCards(*this, folder)) {
    configured = false;
    RefuseSetting("GPUSTREAM_SIM_HOST must be a folder that can be written");
  }
  if (const char* mask = Variable("CUDA_VISIBLE_DEVICES")) HideCards(*this, mask);
}

}  // namespace gpustream::sim
