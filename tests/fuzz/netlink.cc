#include <linux/netlink.h>
#include <rdma/rdma_netlink.h>
#include <sys/socket.h>

#include <fstream>

#include <gtest/gtest.h>

#include "daemon/device/device_table.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/fuzz/live_daemon.h"

// The input is a series of requests to RDMA netlink, which may add and delete devices on lo.
namespace verbsd::fuzz {
namespace {

void AppendAttribute(Buffer& message, uint16_t type, Bytes value) {
  Append(message, AsBytes(nlattr{static_cast<uint16_t>(NLA_HDRLEN + value.size()), type}));
  Append(message, value);
  message.resize(NLA_ALIGN(message.size()));
}

void AppendText(Buffer& message, uint16_t type, const char* text) {
  AppendAttribute(message, type, {reinterpret_cast<const uint8_t*>(text), std::strlen(text) + 1});
}

Buffer NetlinkRequest(Input& input, uint32_t next_index) {
  const auto command = input.Below(RDMA_NLDEV_NUM_OPS + 1);
  nlmsghdr header{
      .nlmsg_type = input.Near(static_cast<uint16_t>(RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, command))),
      .nlmsg_flags = input.OneOf<uint16_t>({NLM_F_ACK, NLM_F_DUMP, 0})};
  Buffer message(sizeof header);
  if (!input.Rarely())
    AppendAttribute(message, RDMA_NLDEV_ATTR_DEV_INDEX, AsBytes(next_index - 1 - input.Below(4)));
  if (input.Flag()) AppendAttribute(message, RDMA_NLDEV_ATTR_PORT_INDEX, AsBytes(input.Near(1U)));
  if (input.Flag()) AppendAttribute(message, RDMA_NLDEV_ATTR_STAT_RES, AsBytes(0));
  AppendText(message, RDMA_NLDEV_ATTR_CHARDEV_TYPE, "uverbs");
  AppendText(message, RDMA_NLDEV_ATTR_DEV_NAME, input.OneOf({"rxe0", "siw0", "roce_lo", ""}));
  AppendText(message, RDMA_NLDEV_ATTR_LINK_TYPE, input.OneOf({"rxe", "siw"}));
  AppendText(message, RDMA_NLDEV_ATTR_NDEV_NAME, "lo");
  header.nlmsg_len = input.Near(static_cast<uint32_t>(message.size()));
  std::ranges::copy(AsBytes(header), message.begin());
  if (input.MaybeMutate(message) && input.Flag()) message.resize(input.Below(message.size()));
  return message;
}

// Reads what has been answered, and checks that it consists of whole messages.
size_t CountAnswers(const UniqueFd& socket) {
  size_t count = 0;
  std::array<uint8_t, 4096> datagram{};
  for (ssize_t size = 0; (size = recv(socket.get(), datagram.data(), datagram.size(),
                                      MSG_DONTWAIT | MSG_TRUNC)) > 0;) {
    EXPECT_LE(size, datagram.size());
    for (Bytes rest = Bytes(datagram).first(size); !rest.empty(); ++count) {
      const uint32_t length = Input(rest).Any<nlmsghdr>().nlmsg_len;
      EXPECT_TRUE(sizeof(nlmsghdr) <= length && length <= rest.size());
      rest = rest.subspan(length);
    }
  }
  return count;
}

}  // namespace

void FuzzNetlink(Input& input) {
  Client client;
  const Answer opened = client.Call({.call = abi::Call::kOpenNetlink});
  ASSERT_TRUE(opened.ok());
  while (input.NextStep()) {
    uint32_t next_index = 0;
    std::ifstream(LiveDaemon::Get().dir() / "next-index") >> next_index;
    const Buffer request =
        NetlinkRequest(input, daemon::DeviceTable::kFirstLoopbackIndex + next_index);
    const bool accepted = client.Call({.call = abi::Call::kNetlink}, request).ok();
    const size_t answers = CountAnswers(opened.fds[0]);
    const bool wants_verdict = (Input(request).Any<nlmsghdr>().nlmsg_flags & NLM_F_ACK) != 0;
    EXPECT_TRUE(accepted ? answers != 0 || !wants_verdict : answers == 0);
  }
}

}  // namespace verbsd::fuzz
