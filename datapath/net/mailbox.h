#pragma once

#include <atomic>
#include <deque>
#include <vector>

#include <absl/container/flat_hash_map.h>

#include "datapath/net/worker_interface.h"

struct rte_ring;

namespace verbsd::datapath {

// The part of a worker that other threads touch: a ring of datagrams for it, and a way to wake it.
class Inbox {
 public:
  explicit Inbox(size_t worker);
  ~Inbox();

  // Signals wake_fd() if the worker is asleep.
  void Wake();
  int wake_fd() const { return wake_fd_.get(); }
  // The worker calls these around a sleep. It must not sleep if the first returns false.
  bool AnnounceSleep();
  void EndSleep() { asleep_.store(false, std::memory_order_relaxed); }

 private:
  friend class Mailbox;

  rte_ring* const ring_;
  std::atomic<bool> asleep_ = false;
  UniqueFd wake_fd_ = MakeEventFd();
};

// Passes datagrams to a device on any worker, this one included. Each is queued until Flush.
class Mailbox {
 public:
  class Recipient {
   public:
    virtual ~Recipient() = default;
    // `note` is what the sender gave to Post. The bytes last until this returns.
    virtual void OnForwarded(Bytes ip, uint32_t note) = 0;
    virtual PortCounters& counters() = 0;
  };

  Mailbox(std::deque<Inbox>& inboxes, size_t worker, rte_mempool* pool)
      : inboxes_(inboxes), worker_(worker), pool_(pool), outboxes_(inboxes.size()) {}

  size_t worker() const { return worker_; }
  size_t worker_count() const { return outboxes_.size(); }
  rte_mempool* pool() const { return pool_; }

  void Add(DeviceId device, Recipient& recipient) { recipients_[device] = &recipient; }
  // Datagrams that are still on their way to the device will be dropped.
  void Remove(DeviceId device) { recipients_.erase(device); }

  // Copies a datagram, which may be in two parts.
  void Post(size_t worker, DeviceId device, uint32_t note, Bytes head, Bytes rest = {});
  void Flush();
  // Hands what is in this worker's inbox to the recipients, and returns whether there was any.
  bool Receive();

 private:
  void Flush(size_t worker);
  void Count(DeviceId device, PortCounter drop);

  std::deque<Inbox>& inboxes_;
  size_t worker_;
  rte_mempool* pool_;
  std::vector<Burst> outboxes_;
  absl::flat_hash_map<DeviceId, Recipient*> recipients_;
};

// A QP's number determines its worker, so any worker knows where a packet belongs.
inline size_t WorkerOfQp(wire::QpNumber number, size_t worker_count) {
  return ToInteger(number) % static_cast<uint32_t>(worker_count);
}

}  // namespace verbsd::datapath
