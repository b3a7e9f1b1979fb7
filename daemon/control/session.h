#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "daemon/control/quotas.h"
#include "daemon/net/socket_address.h"
#include "datapath/incident/incident.h"
#include "datapath/os/posix.h"
#include "protocol/bytes.h"
#include "protocol/counters.h"
#include "protocol/failure.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::daemon {

// One request from a client, which is untrusted, and the reply to it.
struct Exchange {
  abi::Request request;
  Bytes body;
  std::vector<UniqueFd> received_fds;

  abi::Reply reply;
  std::vector<uint8_t> response;
  std::vector<int> borrowed_fds;    // Sent with the reply, and left open.
  std::vector<UniqueFd> owned_fds;  // Sent with the reply, and then closed.

  // Consumes the next part of the body.
  template <Plain T>
  T Read() {
    if (body.size() < sizeof(T)) Refuse(EINVAL, "the command is truncated");
    return Take<T>(body);
  }

  void Respond(const Plain auto& part) { Append(response, AsBytes(part)); }

  UniqueFd TakeDescriptor() {
    if (received_fds.size() != 1) Refuse(EINVAL, "the request must carry one descriptor");
    return std::move(received_fds.front());
  }
};

// verbsctl shows a constant by its name, and RDMA netlink by the value that Linux gives it.
struct Constant {
  std::string name;
  uint32_t in_linux;
};

// A QP's own counters. Those that are zero are left out.
using CounterValues = std::vector<std::pair<PortCounter, uint64_t>>;

using FieldValue =
    std::variant<uint64_t, bool, std::string, Constant, SocketAddress, CounterValues>;
// One object, as `verbsctl res` and `rdma resource` show it.
using Row = std::vector<std::pair<const char*, FieldValue>>;

struct Listing {
  std::vector<Row> qps, cqs, mrs, cm_ids, pds, srqs, contexts;
};

class TestRun;

// The process at the other end of a control connection.
struct Client {
  pid_t pid = 0;
  uid_t uid = 0;
  std::string command;  // /proc/PID/comm, escaped because the process chooses it.
  Quotas* quotas = nullptr;
  std::shared_ptr<TestRun> run;  // It is null unless `verbsctl run` is testing the process.

  datapath::Process process() const {
    return {pid, uid, absl::StrCat("pid ", pid, " (", command, ")")};
  }

  // Root and the daemon's own user may see every client, since they could read its memory anyway.
  bool is_operator() const { return uid == 0 || uid == geteuid(); }
  bool MaySee(const Client& other) const { return is_operator() || uid == other.uid; }

  // Returns false where ChargeFor would refuse, for callers that have no command to fail.
  bool WithinQuota(Resource resource, uint64_t amount = 1) const {
    return quotas->Admit(uid, resource, amount);
  }
  // Throws LimitReached if a limit would be exceeded.
  Charge ChargeFor(Resource resource, int64_t amount = 1) const {
    Charge charge(*quotas, uid, resource);
    charge.Add(amount);
    return charge;
  }

  // Prefixes an object's row with the fields that name this process and the device.
  Row DescribeObject(const std::string& device, Row row) const {
    row.insert(
        row.begin(),
        {{"pid", static_cast<uint64_t>(pid)}, {"comm", command}, {"uid", uid}, {"device", device}});
    return row;
  }
};

// The number of objects of each kind, by the name that `verbsctl status` shows.
using ObjectCounts = std::map<std::string, uint64_t>;

// The state of a control connection: an open device, an RDMA CM event channel, a netlink socket, a
// report or a capture. Destroying it releases all of its objects.
class Session {
 public:
  virtual ~Session() = default;

  // Refuses a request by throwing std::system_error.
  virtual void Handle(Exchange& exchange) = 0;
  // The client has gone. This destroys no more than other clients can wait for, and returns how
  // soon to call it again, unless the destructor can do the rest.
  virtual std::optional<Duration> Dismantle() { return std::nullopt; }
  virtual void CountObjects(ObjectCounts& counts) const = 0;
  virtual void List(Listing& /*listing*/) const {}
  // Returns whether it must be closed before the device with that id is removed.
  virtual bool DependsOn(uint16_t /*device*/) const { return false; }
  // Returns whether an injected fault has ended it, so that it must be closed.
  virtual bool has_failed() const { return false; }
  // The daemon is about to close the session, though the client may still be reading its file.
  virtual void OnDaemonStopping() {}
};

}  // namespace verbsd::daemon
