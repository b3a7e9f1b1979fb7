#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include <boost/intrusive/set.hpp>

#include "verbs_shim/core/connection.h"
#include "verbs_shim/verbs/cm_command.h"

namespace verbsd::shim {

// What the shim remembers of a channel's ids, for when the daemon dies. Linux's ucma outlives any
// device: an id that is bound to one gets DEVICE_REMOVAL, and any other, such as a wildcard
// listener, goes on. So the ledger supplies those events, and makes the others again.
class CmLedger {
 public:
  ~CmLedger();

  // Call this after each command that the daemon has carried out, except MIGRATE_ID.
  void Record(const CmCommand& command, std::span<const uint8_t> response);
  // Whether the id has gone with a daemon, and so cannot be moved.
  bool IsRemoved(uint32_t number);
  // Returns zero if it is not known.
  uint64_t UserHandleOf(uint32_t number);
  void MoveTo(CmLedger& other, uint32_t number);
  // Forgets an id. If it has outlived a daemon, returns how many events the program has read.
  std::optional<uint32_t> Destroy(uint32_t number);

  void OnDaemonLost();
  // Makes the ids that have no device in a new daemon. One that it refuses counts as removed.
  void Restore(Connection& connection);
  bool has_listeners() const;
  bool has_removal_events() const { return unread_removals_ != 0; }
  rdma_ucm_event_resp TakeRemovalEvent();

 private:
  enum class State : uint8_t { kWithoutDevice, kOnDevice, kRemovalUnread, kRemoved };

  struct Option {
    uint32_t size = 0;  // It is zero if the option has not been set.
    uint32_t value = 0;
  };

  struct Id : boost::intrusive::set_base_hook<>, NoThrowNew {
    uint32_t number = 0;
    State state = State::kWithoutDevice;
    bool has_lost_a_daemon = false;
    uint32_t events_reported = 0;
    rdma_ucm_create_id creation{};
    std::array<Option, RDMA_OPTION_ID_ACK_TIMEOUT + 1> options;
    sockaddr_in6 address{};
    std::optional<uint32_t> backlog;  // Only a listener has one.
  };

  struct NumberOf {
    using type = uint32_t;
    type operator()(const Id& id) const { return id.number; }
  };

  Id* Find(uint32_t number);
  void Add(uint32_t number, const rdma_ucm_create_id& creation, State state);
  void RecordBinding(uint32_t number, const sockaddr_in6& address, bool has_device);
  void RecordEvent(const rdma_ucm_event_resp& event);
  void MarkRemoved(Id& id);
  static int Recreate(Connection& connection, const Id& id);

  boost::intrusive::set<Id, boost::intrusive::key_of_value<NumberOf>> ids_;
  size_t unread_removals_ = 0;
  uint32_t last_removal_ = 0;  // The search for the next unread one starts here.
};

}  // namespace verbsd::shim
