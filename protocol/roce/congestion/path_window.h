#pragma once

#include <cstdint>
#include <memory>

#include <boost/intrusive/list.hpp>

#include "protocol/verbs/queue_pair.h"

namespace verbsd::roce {

// The shared window: it limits the packets in flight to one host over all QPs, because Ethernet has
// no flow control to protect the receiver's ring. When it is full, QPs wait in FIFO order.
class PathWindow {
 public:
  // A waiting QP is granted this many packets, or the whole window if that is smaller.
  static constexpr uint32_t kGrant = 32;

  // One QP's part of a window.
  class Share : public boost::intrusive::list_base_hook<
                    boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
   public:
    Share(std::shared_ptr<PathWindow> window, verbs::QpOwner& owner)
        : window_(std::move(window)), owner_(owner) {}
    Share(Share&&) = delete;
    ~Share();

    // Returns how many more packets the QP may send. If none, it is queued, and woken by a grant.
    uint32_t Request();
    // Grants `packets` at once, even if that overdraws the window.
    void BypassSharedWindow(uint32_t packets);
    // Sets the number of packets that the QP has in flight.
    void Hold(uint32_t packets);
    // Returns the unused part of the grant to the window.
    void EndTurn();

   private:
    friend class PathWindow;

    std::shared_ptr<PathWindow> window_;
    verbs::QpOwner& owner_;
    uint32_t held_ = 0;
    uint32_t granted_ = 0;
  };

  // `capacity` is not zero.
  explicit PathWindow(uint32_t capacity) : capacity_(capacity), free_(capacity) {}
  ~PathWindow();

  uint32_t capacity() const { return capacity_; }
  void Resize(uint32_t capacity);

 private:
  void GrantTurns();

  uint32_t capacity_;
  int64_t free_;  // A long READ, BypassSharedWindow or Resize can make this negative.
  boost::intrusive::list<Share, boost::intrusive::constant_time_size<false>> waiting_;
};

}  // namespace verbsd::roce
