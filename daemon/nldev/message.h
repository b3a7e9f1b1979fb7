#pragma once

#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include <absl/functional/function_ref.h>

#include "protocol/bytes.h"

struct nl_msg;
struct nlattr;

// The messages of RDMA netlink's device interface, which Linux calls nldev.
namespace verbsd::daemon::nldev {

class Message {
 public:
  // libmnl, and so iproute2, reads no longer datagram.
  static constexpr size_t kMaxSize = 4096;

  // Starts an answer to `request`.
  Message(const nlmsghdr& request, uint16_t type, uint16_t flags);

  Bytes bytes() const;
  // Appends the fixed part of a control message, which comes before any attribute.
  void Append(Bytes payload);
  void Put(int attribute, const Plain auto& value) { PutBytes(attribute, AsBytes(value)); }
  void Put(int attribute, const std::string& text);
  void Nest(int attribute, absl::FunctionRef<void()> put_contents);

 private:
  void PutBytes(int attribute, Bytes value);

  std::unique_ptr<nl_msg, void (*)(nl_msg*)> message_;
};

class Request {
 public:
  // Refuses unless the datagram is one well-formed message.
  explicit Request(Bytes datagram);

  const nlmsghdr& header() const;
  bool is_dump() const { return (header().nlmsg_flags & NLM_F_DUMP) == NLM_F_DUMP; }
  bool Has(rdma_nldev_attr attribute) const { return attributes_[attribute] != nullptr; }
  // These refuse if the attribute is missing or malformed.
  uint32_t Number(rdma_nldev_attr attribute) const;
  std::string Text(rdma_nldev_attr attribute) const;

 private:
  Bytes Value(rdma_nldev_attr attribute) const;

  std::unique_ptr<nl_msg, void (*)(nl_msg*)> message_;
  std::array<nlattr*, RDMA_NLDEV_ATTR_MAX> attributes_{};
};

}  // namespace verbsd::daemon::nldev
