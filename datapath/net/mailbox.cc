#include "datapath/net/mailbox.h"

#include <absl/strings/str_cat.h>

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

Inbox::Inbox(size_t worker)
    : ring_(CreateRing(absl::StrCat("inbox", worker), 2048, "a worker's inbox")) {}

Inbox::~Inbox() { rte_ring_free(ring_); }

// DPDK's rings use plain loads and stores, which arm64 may move across an atomic one. With this
// fence and the one in Wake, either the worker sees the entry or its producer sees it asleep.
bool Inbox::AnnounceSleep() {
  asleep_.store(true, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return rte_ring_empty(ring_) != 0;
}

void Inbox::Wake() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (asleep_.exchange(false)) eventfd_write(wake_fd_.get(), 1);
}

void Mailbox::Post(size_t worker, DeviceId device, uint32_t note, Bytes head, Bytes rest) {
  rte_mbuf* datagram = CopyToBuffer(pool_, head, rest);
  if (datagram == nullptr) return Count(device, PortCounter::kDropNoBuffer);
  if (outboxes_[worker].size() == kBurst) Flush(worker);
  datagram->port = device;
  datagram->hash.usr = note;
  outboxes_[worker].push_back(datagram);
}

void Mailbox::Flush() {
  for (size_t worker = 0; worker < outboxes_.size(); ++worker) Flush(worker);
}

void Mailbox::Flush(size_t worker) {
  Burst& outbox = outboxes_[worker];
  if (outbox.empty()) return;
  for (rte_mbuf* datagram : Enqueue(inboxes_[worker].ring_, {outbox.data(), outbox.size()})) {
    Count(datagram->port, PortCounter::kDropQueueFull);
    rte_pktmbuf_free(datagram);
  }
  outbox.clear();
  inboxes_[worker].Wake();
}

// It takes more than a burst can send, so that unacknowledged local traffic cannot pile up.
bool Mailbox::Receive() {
  std::array<rte_mbuf*, 4 * kBurst> room;
  const std::span<rte_mbuf*> datagrams = Dequeue(inboxes_[worker_].ring_, room);
  for (rte_mbuf* datagram : datagrams) {
    const auto found = recipients_.find(datagram->port);
    if (found == recipients_.end()) continue;
    found->second->OnForwarded(BytesOf(datagram), datagram->hash.usr);
  }
  Free(datagrams);
  return !datagrams.empty();
}

void Mailbox::Count(DeviceId device, PortCounter drop) {
  const auto found = recipients_.find(device);
  if (found != recipients_.end()) found->second->counters().Add(drop);
}

}  // namespace verbsd::datapath
