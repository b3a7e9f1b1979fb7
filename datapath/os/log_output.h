#pragma once

#include <string>

#include "datapath/os/posix.h"

namespace verbsd {

// Writes lines to an inherited descriptor without ever waiting for its reader. It does not set
// O_NONBLOCK there, since that would also apply to the other processes that share the descriptor.
class LogOutput {
 public:
  explicit LogOutput(int fd);

  // Returns false, with errno set, if none of the line was written. If only a part was, the rest
  // goes before any later line.
  bool Write(const std::string& line);
  // Writes that rest, and returns whether nothing is left.
  bool Flush();

 private:
  ssize_t WriteSome(const std::string& text) const;

  int inherited_;
  bool is_socket_ = false;
  UniqueFd reopened_;  // The same pipe or terminal, with flags of our own.
  std::string rest_;
};

}  // namespace verbsd
