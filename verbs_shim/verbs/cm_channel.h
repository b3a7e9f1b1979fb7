#pragma once

#include <cstdint>
#include <span>

#include "verbs_shim/core/connection.h"
#include "verbs_shim/core/files.h"

namespace verbsd::shim {

// An open /dev/infiniband/rdma_cm. The application's descriptor is a socket that holds one byte
// while the daemon has an event for it, so blocking, O_NONBLOCK and epoll need no emulation.
class CmChannel final : public File {
 public:
  static constexpr dev_t kDeviceNumber = 10 << 8 | 58;  // Major 10 is Linux's misc driver.

  // Returns a descriptor, or -1 and errno.
  static int Open();

  // Whether the command is for GetEvent. It never is in a child, which must leave the byte alone.
  bool MustWait(std::span<const uint8_t> written) const;
  // Waits for an event, holding no lock or reference, and fetches it. Returns an errno.
  static int GetEvent(int fd, ino_t inode, std::span<const uint8_t> written);

  int Execute(std::span<const uint8_t> written) override;

 private:
  CmChannel() : File(Kind::kCmChannel, kDeviceNumber) {}

  void Release() override { connection_.Close(); }

  Connection connection_;
  uint64_t token_ = 0;
};

}  // namespace verbsd::shim
