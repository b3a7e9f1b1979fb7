#pragma once

namespace verbsd::abi {

// This is sscanf. From glibc 2.38, the headers bind that name to a symbol that older ones lack.
[[gnu::format(scanf, 2, 3)]] int Scan(const char* text, const char* format,
                                      ...) __asm__("__isoc99_sscanf");

}  // namespace verbsd::abi
