#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include <absl/container/node_hash_map.h>
#include <boost/intrusive/list.hpp>

#include "protocol/verbs/queue_pair.h"

namespace verbsd::roce {

// Limits the packets in flight to one host, over all QPs and workers, because Ethernet has no flow
// control to protect the receiver's ring. When it is full, the workers that wait for it divide it
// equally. Within a worker, open devices take turns, and within a device its QPs do.
class SharedWindow {
  using Hook =
      boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
  template <typename T>
  using Queue = boost::intrusive::list<T, boost::intrusive::constant_time_size<false>>;
  struct Device;
  struct Lane;

 public:
  // A QP that has waited is granted this many packets, or less if the window is small.
  static constexpr uint32_t kTurn = 32;
  // A worker with nothing in flight may send this many packets even if the window is full. Their
  // acknowledgement wakes it, so no worker has to wake another.
  static constexpr uint32_t kOverdraft = 4;

  // One QP's part of the window, which must outlive it. Only the QP's worker may use it.
  class Share : public Hook {
   public:
    Share(SharedWindow& window, size_t worker, verbs::QueuePair& qp);
    Share(Share&&) = delete;
    ~Share();

    // Returns how many more packets the QP may send, which may be more or fewer than `wanted`. If
    // none, the QP is queued, and woken when its turn comes.
    uint32_t Request(uint32_t wanted) { return granted_ >= wanted ? granted_ : TopUp(wanted); }
    // Grants `packets` at once, even if that overdraws the window.
    void Overdraw(uint32_t packets);
    // Sets the number of packets that the QP has in flight.
    void Hold(uint32_t packets);
    // Returns the unused part of the grant to the window.
    void EndTurn();

   private:
    friend class SharedWindow;

    uint32_t TopUp(uint32_t wanted);

    SharedWindow& window_;
    Lane& lane_;
    verbs::QueuePair& qp_;
    const verbs::KeyTable* const device_key_;  // An XRC target's domain changes, and this must not.
    Device& device_;
    uint32_t held_ = 0;
    uint32_t granted_ = 0;
  };

  SharedWindow(uint32_t capacity, size_t workers)
      : assumed_(capacity), capacity_(capacity), lanes_(workers) {}
  ~SharedWindow();

  uint32_t capacity() const { return capacity_.load(std::memory_order_relaxed); }
  // The host's grant, which must not be zero, is the capacity until it expires. A larger capacity
  // takes effect when a packet is next acknowledged.
  void OnGrant(Time now, uint32_t packets) {
    capacity_.store(packets, std::memory_order_relaxed);
    grant_expiry_.store(now + kGrantLife, std::memory_order_relaxed);
  }
  void ExpireGrant(Time now) {
    if (capacity() == assumed_ || now < grant_expiry_.load(std::memory_order_relaxed)) return;
    capacity_.store(assumed_, std::memory_order_relaxed);
  }

 private:
  // Standard packets elicit no grant, so one made for a crowd must not bind them for ever.
  static constexpr Duration kGrantLife = std::chrono::seconds(1);

  // The QPs of one open device.
  struct Device : Hook {
    Queue<Share> waiting;
    uint32_t shares = 0;
  };

  // One worker's part of the window. An open device is known by its key table.
  struct alignas(64) Lane {
    absl::node_hash_map<const verbs::KeyTable*, Device> devices;
    Queue<Device> waiting;
    int32_t taken = 0;
    bool contends = false;  // It is counted in `contenders_`.
  };

  uint32_t Take(Lane& lane, uint32_t wanted, bool whole_turn);
  void Charge(Lane& lane, int32_t packets);
  void GrantTurns(Lane& lane);

  const uint32_t assumed_;
  std::atomic<uint32_t> capacity_;
  std::atomic<Time> grant_expiry_{};
  std::atomic<int32_t> taken_ = 0;        // A READ or an overdraft can take it past the capacity.
  std::atomic<uint32_t> contenders_ = 0;  // The workers that have a QP waiting.
  std::vector<Lane> lanes_;
};

}  // namespace verbsd::roce
