#include "daemon/nldev/message.h"

#include <netlink/attr.h>
#include <netlink/msg.h>

#include "protocol/failure.h"

namespace verbsd::daemon::nldev {
namespace {

void RequireRoom(bool had_room) {
  if (!had_room) Refuse(EMSGSIZE, "the answer does not fit in a netlink message");
}

}  // namespace

Message::Message(const nlmsghdr& request, uint16_t type, uint16_t flags)
    : message_(nlmsg_alloc_size(kMaxSize), nlmsg_free) {
  if (!message_) throw std::bad_alloc();
  nlmsg_put(message_.get(), request.nlmsg_pid, request.nlmsg_seq, type, 0, flags);
}

Bytes Message::bytes() const {
  const nlmsghdr* header = nlmsg_hdr(message_.get());
  return {reinterpret_cast<const uint8_t*>(header), header->nlmsg_len};
}

void Message::Append(Bytes payload) {
  RequireRoom(nlmsg_append(message_.get(), const_cast<uint8_t*>(payload.data()), payload.size(),
                           NLMSG_ALIGNTO) == 0);
}

void Message::PutBytes(int attribute, Bytes value) {
  RequireRoom(nla_put(message_.get(), attribute, static_cast<int>(value.size()), value.data()) ==
              0);
}

void Message::Put(int attribute, const std::string& text) {
  RequireRoom(nla_put_string(message_.get(), attribute, text.c_str()) == 0);
}

void Message::Nest(int attribute, absl::FunctionRef<void()> put_contents) {
  nlattr* start = nla_nest_start(message_.get(), attribute);
  RequireRoom(start != nullptr);
  put_contents();
  nla_nest_end(message_.get(), start);
}

Request::Request(Bytes datagram) : message_(nlmsg_alloc_size(datagram.size()), nlmsg_free) {
  if (!message_) throw std::bad_alloc();
  nlmsghdr* copy = nlmsg_hdr(message_.get());
  std::ranges::copy(datagram, reinterpret_cast<uint8_t*>(copy));
  if (!nlmsg_ok(copy, static_cast<int>(datagram.size())) ||
      NLMSG_ALIGN(copy->nlmsg_len) < datagram.size() ||
      nlmsg_parse(copy, 0, attributes_.data(), RDMA_NLDEV_ATTR_MAX - 1, nullptr) != 0) {
    Refuse(EINVAL, "the datagram is not one netlink message");
  }
}

const nlmsghdr& Request::header() const { return *nlmsg_hdr(message_.get()); }

Bytes Request::Value(rdma_nldev_attr attribute) const {
  if (!Has(attribute)) Refuse(EINVAL, "attribute ", attribute, " is missing");
  return {static_cast<const uint8_t*>(nla_data(attributes_[attribute])),
          static_cast<size_t>(nla_len(attributes_[attribute]))};
}

uint32_t Request::Number(rdma_nldev_attr attribute) const {
  Bytes value = Value(attribute);
  if (value.size() != sizeof(uint32_t)) Refuse(EINVAL, "attribute ", attribute, " is no number");
  return Take<uint32_t>(value);
}

std::string Request::Text(rdma_nldev_attr attribute) const {
  const Bytes value = Value(attribute);
  return {value.begin(), std::ranges::find(value, 0)};
}

}  // namespace verbsd::daemon::nldev
