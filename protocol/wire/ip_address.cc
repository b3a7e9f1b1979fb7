#include "protocol/wire/ip_address.h"

#include <arpa/inet.h>

namespace verbsd::wire {

std::string IpAddress::ToString() const {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (is_v4()) return inet_ntop(AF_INET, v4().data(), text.data(), text.size());
  return inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
}

}  // namespace verbsd::wire
