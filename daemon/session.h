#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "daemon/refusal.h"
#include "datapath/posix.h"
#include "protocol/wire/bytes.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::daemon {

// One request from a client, which is untrusted, and the reply to it.
struct Exchange {
  abi::Request request;
  Bytes body;
  std::vector<UniqueFd> received;

  abi::Reply reply;
  std::vector<uint8_t> response;
  std::vector<int> lent;        // Sent, and still the daemon's.
  std::vector<UniqueFd> given;  // Sent, then closed.

  // The next part of the body.
  template <Plain T>
  T Read() {
    if (body.size() < sizeof(T)) Refuse(EINVAL, "the command is truncated");
    return Take<T>(body);
  }

  void Respond(const Plain auto& part) {
    const Bytes bytes = AsBytes(part);
    response.insert(response.end(), bytes.begin(), bytes.end());
  }

  UniqueFd TakeDescriptor() {
    if (received.size() != 1) Refuse(EINVAL, "the request must carry one descriptor");
    return std::move(received.front());
  }
};

// The process at the other end of a connection.
struct Peer {
  pid_t pid = 0;
  uid_t uid = 0;
};

// How many of each kind of object exist.
using Census = std::map<std::string, uint64_t>;

// What a connection has become. Destroying it releases all that the client had.
class Session {
 public:
  virtual ~Session() = default;

  // Throws std::system_error to refuse.
  virtual void Handle(Exchange& exchange) = 0;
  virtual void AddTo(Census& census) const = 0;
};

}  // namespace verbsd::daemon
