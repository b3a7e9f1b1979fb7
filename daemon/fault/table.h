#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/control/test_run.h"
#include "daemon/device/device.h"
#include "datapath/fault/qp_faults.h"

namespace verbsd::daemon {

// The faults that users have injected. It says whom each covers, starts and ends them on time, and
// carries out the events that workers set off.
class FaultTable {
 public:
  // An open device, to which faults can happen.
  class Target : public ListHook<Target> {
   public:
    virtual ~Target() = default;
    virtual const Client& client() const = 0;
    virtual Device& device() const = 0;
    // These are all the faults that cover it now.
    virtual void SetFaults(const datapath::Faults& faults) = 0;
    // Raises a fault's event for the QP that set it off, or else for all that it is aimed at.
    // Returns for how many objects.
    virtual size_t Strike(const datapath::FaultSpec& spec, std::optional<wire::QpNumber> qp) = 0;
  };

  // `after_strike` must close the sessions whose device has failed.
  FaultTable(EventLoop& loop, const Devices& devices, std::function<void()> after_strike);

  // Returns the fault's number. If the client is in a run, the fault covers that run alone.
  // `salt` is added to the seed.
  uint32_t Add(const Client& client, const std::string& text, uint64_t salt);
  // Removes one fault that the client may see, or with zero all its own that are of no run.
  void Clear(const Client& client, uint64_t id);
  void OnRunEnded(const TestRun& run);
  // Returns JSON for verbsctl.
  std::string Report(const Client& reader) const;

  void AddTarget(Target& target);
  bool empty() const { return entries_.empty(); }
  // Returns the errno with which a call is to fail, or zero. An RDMA CM call may have no device.
  int ErrorOfCall(const Client& client, Device* device, std::string_view call);
  bool IsPortDown(const Client& client, const Device& device) const;
  // Returns whether an outage lies between the client and the peer, in either direction.
  bool Partitions(const Client& client, const Device& device, const wire::IpAddress& peer) const {
    return FindOutage(client, device, peer, std::nullopt) != nullptr;
  }
  // Returns whether an outage loses a message that sets up or ends a connection, and counts it.
  bool Loses(const Client& client, Device& device, const wire::IpAddress& peer,
             std::optional<verbs::Direction> direction = {});

 private:
  datapath::Fault* FindOutage(const Client& client, const Device& device,
                              const wire::IpAddress& peer,
                              std::optional<verbs::Direction> direction) const;

  using State = datapath::Fault::State;

  struct Entry {
    std::shared_ptr<datapath::Fault> fault;
    std::string text;
    Client owner;
    std::optional<uid_t> victim;  // It is empty if the fault may cover any user.
    Charge memory;
    std::optional<EventLoop::Timeout> start, end;

    bool Covers(const Client& client, const Device* device) const;
  };

  void Start(Entry& entry);
  void OnTrigger(const datapath::Fault::Trigger& trigger);
  bool Strike(Entry& entry, std::optional<wire::QpNumber> qp);
  void Enter(Entry& entry, State state);
  void RemoveIf(const std::function<bool(const Entry&)>& is_chosen);
  datapath::Faults Covering(const Target& target) const;

  EventLoop& loop_;
  const Devices& devices_;
  std::function<void()> after_strike_;
  MessageQueue<datapath::Fault::Trigger> triggers_;
  List<Target> targets_;
  std::map<uint32_t, Entry> entries_;
  uint32_t last_id_ = 0;
};

}  // namespace verbsd::daemon
