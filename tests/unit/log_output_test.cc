#include "datapath/os/log_output.h"

#include <poll.h>
#include <pty.h>

#include <gtest/gtest.h>

namespace verbsd {
namespace {

// Fills the writing end, and checks that the reader then finds whole lines only.
void CheckFullOutput(const std::array<int, 2>& ends) {
  const UniqueFd reader(ends[0]), writer(ends[1]);
  LogOutput output(writer.get());
  const std::string line = std::string(998, 'x') + ';';
  std::string written, received;
  while (output.Write(line)) written += line;
  EXPECT_EQ(errno, EAGAIN);
  EXPECT_EQ(fcntl(writer.get(), F_GETFL) & O_NONBLOCK, 0);

  for (std::array<char, 4096> block; received.size() < written.size();) {
    output.Flush();
    pollfd readable{reader.get(), POLLIN};
    if (poll(&readable, 1, 10) != 1) continue;
    received.append(block.data(), read(reader.get(), block.data(), block.size()));
  }
  EXPECT_EQ(received, written);
  EXPECT_TRUE(output.Write(line));
}

TEST(LogOutput, NeverWaitsForAPipeASocketOrATerminal) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  CheckFullOutput(ends);
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  CheckFullOutput(ends);
  ASSERT_EQ(openpty(&ends[0], &ends[1], nullptr, nullptr, nullptr), 0);
  CheckFullOutput(ends);
}

}  // namespace
}  // namespace verbsd
