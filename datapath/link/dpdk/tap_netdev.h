#pragma once

#include <string>

#include "datapath/os/posix.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

// The TAP that represents a port that DPDK owns to the kernel. A persistent TAP of that name is
// used as it is. Otherwise one is made, with the port's MAC address, and lasts as long as this.
class TapNetdev {
 public:
  TapNetdev(std::string name, const wire::MacAddress& mac);

  // The descriptor is readable when the kernel has a frame to send.
  int fd() const { return fd_.get(); }
  // Returns the frame's size, or zero if there is none. Recreates the TAP if it has been deleted.
  size_t Read(MutableBytes out);
  // Any thread may call this. The TAP's own statistics count the frames that the kernel refuses.
  void Write(Bytes frame) const;
  void SetCarrier(bool on);

 private:
  void Attach();

  std::string name_;
  wire::MacAddress mac_;
  UniqueFd fd_;
  int carrier_ = 0;  // Zero or one, as TUNSETCARRIER takes it.
};

}  // namespace verbsd::datapath
