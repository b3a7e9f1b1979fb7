#pragma once

#include <cstdint>
#include <span>

#include "verbs_shim/core/connection.h"
#include "verbs_shim/core/files.h"
#include "verbs_shim/verbs/cm_ledger.h"

namespace verbsd::shim {

// An open /dev/infiniband/rdma_cm. The daemon keeps one byte in a socket while it has an event,
// and that socket makes the application's descriptor readable. The channel outlives the daemon, and
// joins the next one. Unless a comment says otherwise, a method that returns an int returns an
// errno.
class CmChannel final : public File {
 public:
  static constexpr dev_t kDeviceNumber = 10 << 8 | 58;  // Major 10 is Linux's misc driver.

  // Returns a descriptor, or -1 and errno.
  static int Open();
  ~CmChannel() override;

  // Whether the command is for GetEvent. It never is in a child, which must leave the byte alone.
  bool MustWait(std::span<const uint8_t> written) const;
  // Waits for an event, holding no lock or reference, and fetches it.
  static int GetEvent(int fd, uint64_t serial, std::span<const uint8_t> written);

  int Write(int fd, std::span<const uint8_t> written) override;

 private:
  CmChannel() : File(Kind::kCmChannel, kDeviceNumber) {}

  void Release() override;

  int Connect();
  int TryGetEvent(int fd, const CmCommand& command);
  int Migrate(int fd, const CmCommand& command);
  int DestroyAndCheckId(int fd, const CmCommand& command);
  int DestroyId(int fd, const CmCommand& command);
  int Forward(const CmCommand& command);
  // Call this when the connection is lost. It tries to join another daemon.
  void Recover(int fd);
  void UpdateTimer(int fd);

  Mutex mutex_;
  Connection connection_;
  uint64_t token_ = 0;
  PrivateFd notifications_;
  CmLedger ledger_;
  // Once a daemon has died, this timerfd makes the descriptor readable for the ledger's events, and
  // at intervals while a listener waits for the next daemon.
  PrivateFd timer_;
  bool is_checked_ = false;
  bool awaits_daemon_ = false;
};

}  // namespace verbsd::shim
