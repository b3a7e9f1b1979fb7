#include <linux/limits.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <string>
#include <vector>

#include "daemon/verbsctl/hidden_variables.h"

// The bundle's bin/verbsd and bin/verbsctl are copies of this static program. It starts the real
// one under the bundle's own dynamic loader, which an ELF file could name only by an absolute path.
int main(int argc, char** argv) {
  using namespace verbsd::verbsctl;
  std::array<char, PATH_MAX> buffer{};
  if (readlink("/proc/self/exe", buffer.data(), buffer.size() - 1) < 0) {
    std::perror("verbsd needs /proc: /proc/self/exe");
    return 127;
  }
  const std::string self = buffer.data();
  const std::string name = self.substr(self.rfind('/') + 1);
  const std::string libexec = self.substr(0, self.rfind('/')) + "/../libexec/";

  const std::string loader = libexec + "ld.so";
  const std::string program = libexec + name + ".dynamic";
  std::vector<const char*> words{name.c_str(), "--inhibit-cache", "--library-path", "$ORIGIN/lib",
                                 program.c_str()};
  words.insert(words.end(), argv + 1, argv + argc + 1);

  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (!std::string_view(*variable).starts_with(kLoaderPrefix)) continue;
    *variable = strdup((std::string(kHiddenPrefix) + *variable).c_str());
  }
  execv(loader.c_str(), const_cast<char**>(words.data()));
  std::perror(loader.c_str());
  return 127;
}
