#include "daemon/verbsctl/connection.h"

#include <grp.h>

#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/socket.h"

namespace verbsd::verbsctl {

std::string ExplainAccessDenied() {
  const char* chosen = abi::Setting("VERBSD_RUNTIME_DIR");
  const std::string dir = chosen != nullptr ? chosen : abi::kSystemRuntimeDir;
  const std::string socket = dir + "/" + abi::kSocketName;
  struct stat status {};
  if (stat(socket.c_str(), &status) != 0 || eaccess(socket.c_str(), W_OK) == 0) return "";
  const group* entry = getgrgid(status.st_gid);
  const std::string name = entry != nullptr ? entry->gr_name : std::to_string(status.st_gid);
  return "the daemon in " + dir + " serves only group " + name + ": run `sudo usermod -aG " + name +
         " $USER`, and log in again";
}

UniqueFd Connect() {
  const std::string dir = abi::FindRuntimeDir().data();
  UniqueFd connection(abi::Connect(dir.c_str()));
  const int error = errno;
  for (const abi::DirName& other : {abi::PrivateRuntimeDir(), abi::OwnRuntimeDir()}) {
    if (!connection) connection = UniqueFd(abi::Connect(other.data()));
  }
  if (!connection) {
    if (const std::string why = ExplainAccessDenied(); !why.empty()) throw std::runtime_error(why);
    throw std::runtime_error("no daemon answers in " + dir + " (" + std::strerror(error) +
                             "): run `sudo systemctl start verbsd` or `verbsd --netdev IF`");
  }
  constexpr timeval kReplyTimeout{.tv_sec = 30};
  setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &kReplyTimeout, sizeof kReplyTimeout);
  return connection;
}

UniqueFd Call(const UniqueFd& connection, const abi::Request& request, Bytes body,
              std::span<const int> fds) {
  abi::Reply reply;
  abi::Descriptors received;
  const bool answered = abi::SendMessage(connection.get(), request, body, fds) &&
                        abi::ReceiveMessage(connection.get(), reply, {}, received) >= 0;
  if (reply.version != abi::kVersion) {
    throw std::runtime_error(
        "the daemon is of another version: restart it, or use its own verbsctl");
  }
  if (!answered) {
    CheckCall(-1, errno == EAGAIN ? "the daemon is stopped or stuck"
                                  : "the daemon hung up, as it does past the limit on clients");
  }
  errno = reply.error;
  CheckCall(-reply.error, "the daemon refused, and its log says why");
  return UniqueFd(received.fds[0]);
}

Mapping MapReport(const UniqueFd& connection, abi::Topic topic, Bytes body) {
  const UniqueFd file = Call(
      connection, {.call = abi::Call::kReport, .argument = static_cast<uint64_t>(topic)}, body);
  struct stat status {};
  CheckCall(fstat(file.get(), &status), "reading the daemon's answer");
  return {file.get(), static_cast<size_t>(status.st_size)};
}

Json FetchReport(abi::Topic topic) {
  const Mapping file = MapReport(Connect(), topic);
  return Json::parse(file.bytes().begin(), file.bytes().end());
}

const Json& FindDevice(const Json& devices, const std::string& name) {
  if (devices.contains(name)) return devices[name];
  std::string message = "there is no device '" + name + "'. The daemon serves:";
  for (const auto& device : devices.items()) message += " " + device.key();
  throw std::runtime_error(message);
}

}  // namespace verbsd::verbsctl
