#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "daemon/control/quotas.h"
#include "datapath/os/posix.h"
#include "protocol/bytes.h"
#include "protocol/refusal.h"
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

// One object, as `verbsctl res` shows it.
using Row = std::vector<std::pair<const char*, std::variant<uint64_t, bool, std::string>>>;

struct Listing {
  std::vector<Row> qps, cqs, mrs, cm_ids;
};

// The process at the other end of a connection.
struct Peer {
  pid_t pid = 0;
  uid_t uid = 0;
  std::string command;  // Its own choice, so all but printable ASCII is escaped.
  Quotas* quotas = nullptr;

  // Whoever could read the daemon's memory anyway may see every client.
  bool is_operator() const { return uid == 0 || uid == geteuid(); }
  bool MaySee(const Peer& other) const { return is_operator() || uid == other.uid; }

  // For where no client waits for an answer.
  bool MayTake(Resource resource, uint64_t amount = 1) const {
    return quotas->Admit(uid, resource, amount);
  }
  // Refuses past a limit.
  Charge Take(Resource resource, int64_t amount = 1) const {
    Charge charge(*quotas, uid, resource);
    charge.Add(amount);
    return charge;
  }

  // Says whose an object is, and where.
  Row Owning(const std::string& device, Row row) const {
    row.insert(
        row.begin(),
        {{"pid", static_cast<uint64_t>(pid)}, {"comm", command}, {"uid", uid}, {"device", device}});
    return row;
  }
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
  virtual void List(Listing& /*listing*/) const {}
  // Returns whether it must be closed before the device with that id is removed.
  virtual bool DependsOn(uint16_t /*device*/) const { return false; }
};

}  // namespace verbsd::daemon
