#include "daemon/verbsctl/doctor_peer.h"

#include <netdb.h>

#include <thread>

#include <absl/strings/escaping.h>

#include "daemon/net/socket_address.h"
#include "protocol/wire/packet.h"

namespace verbsd::verbsctl {
namespace {

Json Probe(const daemon::SocketAddress& peer) {
  const UniqueFd connection = Connect();
  Call(connection, {.call = abi::Call::kProbePeer}, AsBytes(peer.ToSockaddr()));
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
    const Answer answer = Call(connection, {.call = abi::Call::kProbePeer});
    if (!answer.body.empty()) return Json::parse(answer.body);
  }
}

// A peer that speaks only one transport is normal, so the other's silence is then a warning.
void JudgeRoce(Findings& findings, const std::string& host, const Json& roce, bool has_iwarp) {
  constexpr const char* kCheck = "peer roce";
  if (roce.contains("cause")) {
    const std::string finding = host + ": " + roce["finding"].get<std::string>();
    return has_iwarp ? findings.Warn(kCheck, finding, roce["remedy"], roce["cause"])
                     : findings.Fail(kCheck, finding, roce["remedy"], roce["cause"]);
  }
  const unsigned requests = roce["requests"], replies = roce["replies"];
  const std::string finding =
      absl::StrCat(host, " answered ", replies, " of ", requests, " probes on UDP port 4791, in ",
                   roce["round_trip_us"].dump(), " us at best");
  if (replies == requests) return findings.Ok(kCheck, finding);
  findings.Warn(kCheck, finding, "look for congestion or a bad link", "loss");
}

void JudgeIwarp(Findings& findings, const daemon::SocketAddress& peer, const Json& facts,
                bool has_roce) {
  constexpr const char* kCheck = "peer iwarp";
  const std::string host = peer.ip.ToString(), reply = facts["tcp"];
  const std::string port = absl::StrCat("TCP port ", facts["tcp_port"].dump(), " of ", host);
  const auto complain = [&](const std::string& finding, const char* remedy, const char* cause) {
    return has_roce && peer.port == 0 ? findings.Warn(kCheck, finding, remedy, cause)
                                      : findings.Fail(kCheck, finding, remedy, cause);
  };
  if (reply == "untried")
    return complain("no TCP socket could be opened", "see `verbsctl status`", "");
  if (reply != "open" && reply != "refused") {
    const bool is_up =
        has_roce || reply == "prohibited" || facts["has_mapper"] || facts["longest_passed"] != 0;
    if (!is_up) {
      return complain(port + " does not answer",
                      "check that the host is up, and that its firewall lets that port through",
                      "host-down");
    }
    return complain(port + " does not answer, though the host is up",
                    peer.port != 0 ? "let that port through the firewalls"
                                   : "name the port of an iWARP listener with --port",
                    "firewall");
  }
  if (peer.port == 0) {
    return findings.Ok(
        kCheck,
        absl::StrCat("TCP reaches ", host, facts["has_mapper"] ? ", whose port mapper answers" : "",
                     "; --port tries a listener"));
  }
  if (reply == "open") return findings.Ok(kCheck, port + " accepts connections");
  complain("nothing listens on " + port, "start the server, on the peer's iWARP device",
           "no-listener");
}

// RoCE cannot adapt to the path, so it fails if the device's full packets do not pass.
void JudgeSize(Findings& findings, const std::string& host, const Json& facts, const Json& device) {
  constexpr const char* kCheck = "peer mtu";
  const unsigned passed = facts["longest_passed"], mtu = facts["mtu"];
  const std::string netdev = device["netdev"];
  if (passed == mtu) {
    return findings.Ok(
        kCheck, absl::StrCat("packets of ", mtu, " bytes, the MTU of ", netdev, ", reach ", host));
  }
  if (facts["shortest_lost"] == 0) {
    return findings.Warn(kCheck, "the largest packet that reaches " + host + " is unknown",
                         "to measure it, let UDP port 33434 reach that host, and its ICMP errors "
                         "come back");
  }
  const std::string finding = absl::StrCat("the largest packet that reaches ", host, " has ",
                                           passed, " bytes, and the MTU of ", netdev, " is ", mtu);
  const std::string remedy = absl::StrCat("raise the MTU of each hop, or run `sudo ip link set ",
                                          netdev, " mtu ", passed, "` and do likewise on ", host);
  const bool roce_fits = passed >= device["mtu"].get<unsigned>() + wire::kMaxOverhead;
  roce_fits ? findings.Warn(kCheck, finding, remedy, "path-mtu")
            : findings.Fail(kCheck, finding, remedy, "path-mtu");
}

daemon::SocketAddress ResolvePeer(const std::string& host, uint16_t port) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found)) {
    throw std::runtime_error(
        absl::StrCat("--peer '", absl::CHexEscape(host), "': ", gai_strerror(error)));
  }
  sockaddr_in6 any{};
  std::memcpy(&any, found->ai_addr, std::min<size_t>(found->ai_addrlen, sizeof any));
  freeaddrinfo(found);
  daemon::SocketAddress address = daemon::SocketAddress::From(any).value();
  address.port = port;
  return address;
}

}  // namespace

void CheckPeer(Findings& findings, const std::string& name, uint16_t port, const Json& devices) {
  daemon::SocketAddress peer;
  Json facts;
  try {
    peer = ResolvePeer(name, port);
    facts = Probe(peer);
  } catch (const std::exception& failure) {
    return findings.Fail("peer", failure.what(), "");
  }
  const auto device = std::find_if(devices.begin(), devices.end(), [&](const Json& each) {
    return each["number"] == facts["device"];
  });
  if (device == devices.end())
    return findings.Fail("peer", "the devices have changed", "try again");

  const std::string host = peer.ip.ToString();
  const bool has_roce = facts.contains("roce") && !facts["roce"].contains("cause");
  const bool has_iwarp = facts["tcp"] == "open" || facts["has_mapper"];
  if (facts.contains("roce")) JudgeRoce(findings, host, facts["roce"], has_iwarp);
  const bool serves_iwarp = std::any_of(devices.begin(), devices.end(), [&](const Json& each) {
    return each["netdev"] == (*device)["netdev"] && each["transport"] == "iwarp";
  });
  if (serves_iwarp) JudgeIwarp(findings, peer, facts, has_roce);
  if (has_roce || facts["tcp"] == "open" || facts["tcp"] == "refused") {
    JudgeSize(findings, host, facts, *device);
  }
}

}  // namespace verbsd::verbsctl
