#include "verbs_shim/verbs/cm_channel.h"

#include <fcntl.h>
#include <rdma/rdma_user_cm.h>

#include <algorithm>
#include <cstring>

namespace verbsd::shim {
namespace {

// Checks the length against the header, which rejects a stray write that was meant for a file.
bool IsWellFormed(std::span<const uint8_t> written) {
  return written.size() >= sizeof(rdma_ucm_cmd_hdr) + Load<rdma_ucm_cmd_hdr>(written).in;
}

}  // namespace

int CmChannel::Open() {
  auto* channel = new CmChannel;
  if (channel == nullptr) return FailWith(ENOMEM);
  const char* devices = abi::Setting("VERBSD_DEVICES");
  const std::span visible(reinterpret_cast<const uint8_t*>(devices),
                          devices != nullptr ? std::strlen(devices) : 0);
  ReplyMessage reply;
  int error = channel->connection_.Open();
  if (error == 0) error = channel->connection_.Call({.call = abi::Call::kOpenCm}, visible, reply);
  if (error != 0) {
    delete channel;
    return FailWith(error);
  }
  channel->token_ = reply.header.token;
  return InstallFile(reply.descriptors.fds[0], channel);
}

bool CmChannel::MustWait(std::span<const uint8_t> written) const {
  return !connection_.inherited() && IsWellFormed(written) &&
         Load<rdma_ucm_cmd_hdr>(written).cmd == RDMA_USER_CM_CMD_GET_EVENT;
}

int CmChannel::GetEvent(int fd, ino_t inode, std::span<const uint8_t> written) {
  const int flags = fcntl(fd, F_GETFL);
  for (;;) {
    // The thread may be cancelled here, or leave by a signal handler, so it only peeks.
    char byte = 0;
    const int wait_error = recv(fd, &byte, 1, MSG_PEEK) < 0 ? errno : 0;

    const Uninterrupted uninterrupted;
    const FileRef channel(fd);
    if (!channel || channel->inode() != inode || channel->closing()) break;
    if (wait_error == EAGAIN || wait_error == EINTR) return wait_error;
    // Another thread may have taken the byte first, or the daemon withdrawn the event.
    const ssize_t size = recv(fd, &byte, 1, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN) continue;
    const int error = size == 1 ? channel->Execute(written) : ENODEV;
    if (error != EAGAIN) return error;
  }
  // Another thread has closed the channel. The kernel leaves a blocking call asleep, and programs
  // rely on that: rping would exit with an error.
  if (flags >= 0 && (flags & O_NONBLOCK)) return EBADF;
  for (;;) pause();
}

int CmChannel::Execute(std::span<const uint8_t> written) {
  if (closing()) return EBADF;
  if (!IsWellFormed(written)) return EINVAL;
  const auto header = Load<rdma_ucm_cmd_hdr>(written);
  abi::Request request{.call = abi::Call::kUcma};
  std::array<uint8_t, abi::kMaxBody> with_value;

  if (header.cmd == RDMA_USER_CM_CMD_MIGRATE_ID) {
    const FileRef from(static_cast<int>(Load<rdma_ucm_migrate_id>(written, sizeof header).fd));
    if (!from || from->kind() != Kind::kCmChannel) return EINVAL;
    request.argument = static_cast<CmChannel&>(*from).token_;
  } else if (header.cmd == RDMA_USER_CM_CMD_SET_OPTION) {
    // The daemon cannot follow the pointer to the value, so the value follows the command.
    const auto option = Load<rdma_ucm_set_option>(written, sizeof header);
    if (written.size() + option.optlen > with_value.size()) return EINVAL;
    std::ranges::copy(written, with_value.begin());
    std::memcpy(with_value.data() + written.size(), reinterpret_cast<const void*>(option.optval),
                option.optlen);
    written = std::span(with_value).first(written.size() + option.optlen);
  }

  ReplyMessage reply;
  const int error = connection_.Call(request, written, reply);
  if (error != 0) return error == EIO ? ENODEV : error;
  if (reply.size != 0) {
    // The response's address comes first in every command but CREATE_ID.
    const size_t at =
        header.cmd == RDMA_USER_CM_CMD_CREATE_ID ? offsetof(rdma_ucm_create_id, response) : 0;
    std::memcpy(reinterpret_cast<void*>(Load<uint64_t>(written, sizeof header + at)),
                reply.body.data(), std::min<size_t>(reply.size, header.out));
  }
  return 0;
}

}  // namespace verbsd::shim
