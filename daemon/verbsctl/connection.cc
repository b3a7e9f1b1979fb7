#include "daemon/verbsctl/connection.h"

#include <grp.h>

#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/socket.h"

namespace verbsd::verbsctl {
namespace {

UniqueFd WithTimeout(UniqueFd connection) {
  constexpr timeval kReplyTimeout{.tv_sec = 30};
  setsockopt(connection.get(), SOL_SOCKET, SO_RCVTIMEO, &kReplyTimeout, sizeof kReplyTimeout);
  return connection;
}

}  // namespace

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
  return WithTimeout(std::move(connection));
}

UniqueFd ConnectTo(const std::filesystem::path& runtime_dir) {
  return WithTimeout(UniqueFd(CheckCall(abi::Connect(runtime_dir.c_str()),
                                        "connecting to the daemon in " + runtime_dir.string())));
}

Answer Call(const UniqueFd& connection, const abi::Request& request, Bytes body,
            std::span<const int> fds) {
  abi::Reply reply;
  abi::Descriptors received;
  std::array<uint8_t, abi::kMaxBody> reason;
  ssize_t size = -1;
  // A daemon that has hung up may have left its reason.
  if (abi::SendMessage(connection.get(), request, body, fds) || errno == EPIPE) {
    size = abi::ReceiveMessage(connection.get(), reply, reason, received);
  }
  if (reply.version != abi::kVersion) {
    throw std::runtime_error(
        "the daemon is of another version: restart it, or use its own verbsctl");
  }
  CheckCall(size,
            errno == EAGAIN ? "the daemon is stopped or stuck" : "receiving the daemon's reply");
  if (reply.error == 0) {
    return {UniqueFd(received.fds[0]), reply.token, {reason.begin(), reason.begin() + size}};
  }
  throw std::runtime_error(size != 0 ? "the daemon refused: " +
                                           std::string(reason.begin(), reason.begin() + size)
                                     : "the daemon refused, and its log says why: " +
                                           std::generic_category().message(reply.error));
}

Mapping MapReport(const UniqueFd& connection, abi::Topic topic, Bytes body) {
  const UniqueFd file =
      Call(connection, {.call = abi::Call::kReport, .argument = static_cast<uint64_t>(topic)}, body)
          .fd;
  struct stat status {};
  CheckCall(fstat(file.get(), &status), "reading the daemon's answer");
  return {file.get(), static_cast<size_t>(status.st_size)};
}

Json FetchReport(abi::Topic topic) {
  const UniqueFd connection = Connect();
  const Mapping file = MapReport(connection, topic);
  return Json::parse(file.bytes().begin(), file.bytes().end());
}

const Json& FindDevice(const Json& devices, const std::string& name) {
  if (devices.contains(name)) return devices[name];
  std::string message = "there is no device '" + name + "'. The daemon serves:";
  for (const auto& device : devices.items()) message += " " + device.key();
  throw std::runtime_error(message);
}

}  // namespace verbsd::verbsctl
