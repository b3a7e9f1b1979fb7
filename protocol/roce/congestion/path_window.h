#pragma once

#include <cstdint>
#include <memory>

#include <boost/intrusive/list.hpp>

#include "protocol/verbs/queue_pair.h"

namespace verbsd::roce {

// Limits the packets in flight to one host, over all QPs. Ordinary Ethernet has no flow control, so
// this is what keeps senders from overrunning the receiver's ring. QPs that find it full take
// turns.
class PathWindow {
 public:
  // What a QP gets for its turn, if the window is that large.
  static constexpr uint32_t kGrant = 32;

  // One QP's part of a window.
  class Share : public boost::intrusive::list_base_hook<
                    boost::intrusive::link_mode<boost::intrusive::auto_unlink>> {
   public:
    Share(std::shared_ptr<PathWindow> window, verbs::QpOwner& owner)
        : window_(std::move(window)), owner_(owner) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share();

    // How many more packets it may send. If none, its owner is woken when its turn comes.
    uint32_t Request();
    // Takes a turn of so many packets now, though that overdraws the window.
    void JumpQueue(uint32_t packets);
    // Says how many packets it has in flight.
    void Hold(uint32_t packets);
    // Gives back what is left of its turn.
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
  int64_t free_;  // Below zero after a long READ, a jump of the queue, or shrinking.
  boost::intrusive::list<Share, boost::intrusive::constant_time_size<false>> waiting_;
};

}  // namespace verbsd::roce
