#pragma once

#include <span>
#include <string>

namespace gpustream {

// As nvidia-smi writes it, after "GPU-".
inline std::string UuidText(std::span<const char, 16> bytes) {
  constexpr const char* kDigits = "0123456789abcdef";
  std::string text;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) text += '-';
    const auto byte = static_cast<unsigned char>(bytes[i]);
    text += {kDigits[byte / 16], kDigits[byte % 16]};
  }
  return text;
}

}  // namespace gpustream
