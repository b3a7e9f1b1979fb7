#pragma once

#include <cstdint>
#include <string>

#include "datapath/os/posix.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

// The interface by which the kernel knows a port that DPDK owns. A persistent TAP of that name is
// taken as it is. Otherwise one is made, with the port's MAC address, and lasts as long as this.
class TapNetdev {
 public:
  TapNetdev(std::string name, const wire::MacAddress& mac);

  // Readable when the kernel has a frame to send.
  int fd() const { return fd_.get(); }
  // Returns the frame's size, or zero if there is none. Makes the interface again if it has gone.
  size_t Read(MutableBytes out);
  // From any thread. The interface's own statistics count what the kernel refuses.
  void Write(Bytes frame) const;
  void SetCarrier(bool on);

 private:
  void Attach();

  std::string name_;
  wire::MacAddress mac_;
  UniqueFd fd_;
  bool carrier_ = false;
};

}  // namespace verbsd::datapath
