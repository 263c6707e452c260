#pragma once

#include <array>
#include <cstdio>
#include <string>

namespace gpustream {

// "100 bytes" or "1.50 MiB".
inline std::string RoundedSizeText(std::size_t nbytes) {
  if (nbytes < 1024) return std::to_string(nbytes) + (nbytes == 1 ? " byte" : " bytes");
  auto value = static_cast<double>(nbytes) / 1024;
  const char* prefix = "KMGTPE";
  while (value >= 1024) {
    value /= 1024;
    ++prefix;
  }
  std::array<char, 32> rounded{};
  std::snprintf(rounded.data(), rounded.size(), "%.2f %ciB", value, *prefix);
  return rounded.data();
}

// "100 bytes" or "1.50 MiB (1572864 bytes)": near a cap, the rounded figures alone look equal.
inline std::string SizeText(std::size_t nbytes) {
  const std::string rounded = RoundedSizeText(nbytes);
  return nbytes < 1024 ? rounded : rounded + " (" + std::to_string(nbytes) + " bytes)";
}

}  // namespace gpustream
