#pragma once

#include <infiniband/verbs.h>

#include "protocol/verbs/work_request.h"

// The queues between an application and a QP, as the QP sees them.
namespace verbsd::verbs {

class SendQueue {
 public:
  virtual ~SendQueue() = default;

  // Reads the next request. If there is none, the next post wakes the QP.
  virtual bool Peek(SendRequest& out) = 0;
  // Takes the request that Peek has read. Its slot stays in use until it is released.
  virtual void Pop() = 0;

  // Frees the oldest fetched slot.
  virtual void Release() = 0;

  // Forgets everything posted, without completions.
  virtual void Discard() = 0;

  virtual uint32_t depth() const = 0;
};

// A QP's own receive queue, or a shared one.
class ReceiveQueue {
 public:
  virtual ~ReceiveQueue() = default;

  virtual bool Fetch(ReceiveRequest& out) = 0;
  virtual void Discard() = 0;
};

class CompletionQueue {
 public:
  virtual ~CompletionQueue() = default;

  // False if the queue has overflowed.
  [[nodiscard]] virtual bool Push(const ibv_wc& completion, bool solicited) = 0;
};

// Stands in for the queues that an XRC QP lacks.
class NoQueue final : public SendQueue, public ReceiveQueue, public CompletionQueue {
 public:
  bool Peek(SendRequest& /*out*/) override { return false; }
  void Pop() override {}
  void Release() override {}
  void Discard() override {}
  uint32_t depth() const override { return 0; }
  bool Fetch(ReceiveRequest& /*out*/) override { return false; }
  bool Push(const ibv_wc& /*completion*/, bool /*solicited*/) override { return false; }
};

}  // namespace verbsd::verbs
